{{- /* What the schema cannot say, or not clearly. This renders nothing. */}}
{{- $listen := .Values.config.listen }}
{{- if not (regexMatch `^(0\.0\.0\.0|\[::\]):[1-9][0-9]{0,4}$` $listen) }}
  {{- fail (printf "config.listen: the kubelet's probes cannot reach %q. Use \"0.0.0.0:19195\" or \"[::]:19195\", with any port." $listen) }}
{{- else if gt (splitList ":" $listen | last | atoi) 65535 }}
  {{- fail (printf "config.listen: the port in %q is above 65535." $listen) }}
{{- end }}

{{- range .Values.config.cgroups }}
  {{- if hasPrefix "/sys/fs/cgroup" .match }}
    {{- fail (printf "config.cgroups: leave out the mount point in %q, as in \"/mesos/*\"." .match) }}
  {{- end }}
{{- end }}

{{- if and (not .Values.serviceAccount.create) (not .Values.serviceAccount.name) }}
  {{- fail "serviceAccount.name: name the account to use, or set serviceAccount.create to true." }}
{{- end }}
