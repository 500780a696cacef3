{{- /* What the schema cannot say, or not clearly. This renders nothing. */}}
{{- $listen := .Values.config.listen }}
{{- if not (regexMatch `^(0\.0\.0\.0|\[::\]):[1-9][0-9]{0,4}$` $listen) }}
  {{- fail (printf "config.listen: the kubelet's probes cannot reach %q. Use \"0.0.0.0:19195\" or \"[::]:19195\", with any port." $listen) }}
{{- else if gt (splitList ":" $listen | last | atoi) 65535 }}
  {{- fail (printf "config.listen: the port in %q is above 65535." $listen) }}
{{- end }}

{{- $http := (include "reconciler.config" . | fromJson).http }}
{{- $sendsToken := (include "reconciler.portSecrets" . | fromJson).secrets.token_file }}
{{- $sendsCertificate := and $http.client_ca_file (.Values.podMonitor.tlsConfig | default dict).cert }}
{{- if and (or $http.cert_file $http.key_file $http.client_ca_file) (not (and $http.cert_file $http.key_file)) }}
  {{- fail "tls.existingSecret: TLS and client certificates need the port's own certificate and key. Name their Secret." }}
{{- else if and .Values.podMonitor.enabled (or $http.token_file $http.client_ca_file) (not (or $sendsToken $sendsCertificate)) }}
  {{- fail "podMonitor: the port would refuse it. Set token.enabled to true, or give podMonitor.tlsConfig a cert and a keySecret." }}
{{- end }}

{{- range .Values.config.cgroups }}
  {{- if hasPrefix "/sys/fs/cgroup" .match }}
    {{- fail (printf "config.cgroups: leave out the mount point in %q, as in \"/mesos/*\"." .match) }}
  {{- end }}
{{- end }}

{{- if and (not .Values.serviceAccount.create) (not .Values.serviceAccount.name) }}
  {{- fail "serviceAccount.name: name the account to use, or set serviceAccount.create to true." }}
{{- end }}

{{- with .Values.securityContext }}
  {{- $added := dig "capabilities" "add" list . | default list }}
  {{- range $needed := list "SYS_ADMIN" "NET_ADMIN" "DAC_READ_SEARCH" "SYS_PTRACE" }}
    {{- if not (or $.Values.securityContext.privileged (has $needed $added) (has "ALL" $added)) }}
      {{- fail (printf "securityContext.capabilities.add: the daemon needs %s. Your list replaces the chart's, so add it there." $needed) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- with .Values.rollingUpdate }}
  {{- $none := list "0" "0%" }}
  {{- if eq (has (dig "maxUnavailable" 1 . | toString) $none) (has (dig "maxSurge" 0 . | toString) $none) }}
    {{- fail "rollingUpdate: exactly one of maxUnavailable and maxSurge must be 0." }}
  {{- end }}
{{- end }}

{{- $names := list "config" "port-credentials" }}
{{- $places := list }}
{{- range (include "reconciler.hostMounts" . | fromJson).mounts }}
  {{- $place := .at | default (print $.Values.config.paths.root .path) }}
  {{- if has .name $names }}
    {{- fail (printf "extraHostVolumes: the name %q is taken. Choose another." .name) }}
  {{- else if has $place $places }}
    {{- fail (printf "extraHostVolumes: %s is mounted already. Leave it out." .path) }}
  {{- end }}
  {{- $names = append $names .name }}
  {{- $places = append $places $place }}
{{- end }}
