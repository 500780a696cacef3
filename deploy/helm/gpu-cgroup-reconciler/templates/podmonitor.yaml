{{- if .Values.podMonitor.enabled }}
{{- $secrets := (include "reconciler.portSecrets" . | fromJson).secrets }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "reconciler.fullname" . | quote }}
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list . .Values.podMonitor.additionalLabels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "reconciler.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      {{- with $secrets.token_file }}
      authorization:
        type: Bearer
        credentials: {{- toYaml . | nindent 10 }}
      {{- end }}
      {{- if include "reconciler.tls" . }}
      {{- /* Prometheus connects to the pod's address, which no certificate names. */}}
      {{- $tls := dict "serverName" (include "reconciler.fullname" .) }}
      {{- with $secrets.cert_file }}
        {{- $_ := set $tls "ca" (dict "secret" (dict "name" .name "key" "ca.crt")) }}
      {{- end }}
      {{- range $key, $value := .Values.podMonitor.tlsConfig }}
        {{- $_ := set $tls $key $value }}
      {{- end }}
      scheme: https
      tlsConfig: {{- toYaml $tls | nindent 8 }}
      {{- end }}
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      {{- with .Values.podMonitor.scrapeTimeout }}
      scrapeTimeout: {{ . }}
      {{- end }}
      # Otherwise namespace, pod and container name the daemon's pod instead of the GPU workload.
      honorLabels: true
      relabelings:
        # The alerts and the dashboard select on this job, whatever the release is called.
        - action: replace
          replacement: gpu-cgroup-reconciler
          targetLabel: job
        # A pod's address means nothing in an alert, and changes with each rollout.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        {{- with .Values.podMonitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podMonitor.metricRelabelings }}
      metricRelabelings: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
