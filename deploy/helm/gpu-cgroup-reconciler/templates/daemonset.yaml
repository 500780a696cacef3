{{- $mounts := (include "reconciler.hostMounts" . | fromJson).mounts }}
{{- $secrets := (include "reconciler.portSecrets" . | fromJson).secrets }}
{{- $context := deepCopy .Values.securityContext }}
{{- $annotations := .Values.podAnnotations | default dict | deepCopy }}
{{- /* A changed config changes this, which replaces the pods. */}}
{{- $_ := set $annotations "checksum/config" (include "reconciler.toml" . | sha256sum) }}

{{- if $context.privileged }}
  {{- /* The API server refuses the two together. */}}
  {{- $_ = unset $context "allowPrivilegeEscalation" }}
{{- end }}

{{- if and $context.appArmorProfile (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) }}
  {{- $profile := $context.appArmorProfile }}
  {{- $names := dict "Unconfined" "unconfined" "RuntimeDefault" "runtime/default" }}
  {{- $name := get $names $profile.type | default (print "localhost/" $profile.localhostProfile) }}
  {{- $_ = set $annotations "container.apparmor.security.beta.kubernetes.io/reconciler" $name }}
  {{- $_ = unset $context "appArmorProfile" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "reconciler.fullname" . | quote }}
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "reconciler.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  template:
    metadata:
      labels: {{- include "reconciler.labels" (list . .Values.podLabels) | nindent 8 }}
      annotations:
        {{- range $key, $value := $annotations }}
        {{ quote $key }}: {{ include "reconciler.text" $value | quote }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "reconciler.serviceAccount" . | quote }}
      automountServiceAccountToken: {{ include "reconciler.events" . | default "false" }}
      enableServiceLinks: false
      hostPID: true
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector:
        {{- range $key, $value := . }}
        {{ quote $key }}: {{ include "reconciler.text" $value | quote }}
        {{- end }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.podSecurityContext }}
      securityContext: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: reconciler
          {{- with .Values.image }}
          {{- if .digest }}
          image: "{{ .repository }}@{{ .digest }}"
          {{- else }}
          image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}"
          {{- end }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args: [run]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # Where NVIDIA's runtime is the default, this keeps it from handing the pod a GPU or needing a driver.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ splitList ":" .Values.config.listen | last }}
          securityContext: {{- toYaml $context | nindent 12 }}
          resources: {{- toYaml (.Values.resources | default dict) | nindent 12 }}
          {{- range $probe, $path := dict "startupProbe" "/healthz" "readinessProbe" "/readyz" "livenessProbe" "/healthz" }}
          {{- with get $.Values $probe }}
          {{ $probe }}:
            httpGet: {path: {{ $path }}, port: metrics{{ if include "reconciler.tls" $ }}, scheme: HTTPS{{ end }}}
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- end }}
          volumeMounts:
            - name: config
              mountPath: /etc/gpu-cgroup-reconciler
              readOnly: true
            {{- if $secrets }}
            - name: port-credentials
              mountPath: /port-credentials
              readOnly: true
            {{- end }}
            {{- range $mounts }}
            - name: {{ quote .name }}
              mountPath: {{ .at | default (print $.Values.config.paths.root .path) | quote }}
              {{- if not .writable }}
              readOnly: true
              {{- end }}
              {{- if .follow }}
              mountPropagation: HostToContainer
              {{- end }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "reconciler.fullname" . | quote }}
        {{- with $secrets }}
        # Optional, because a missing Secret must close the port, and not keep the pod from repairing.
        - name: port-credentials
          projected:
            defaultMode: 256  # 0400
            sources:
              {{- range . }}
              - secret:
                  name: {{ quote .name }}
                  optional: true
                  items: [{key: {{ .key }}, path: {{ .key }}}]
              {{- end }}
        {{- end }}
        {{- range $mounts }}
        - name: {{ quote .name }}
          hostPath:
            path: {{ quote .path }}
            type: {{ quote .type }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
