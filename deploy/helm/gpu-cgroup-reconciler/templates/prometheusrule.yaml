{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- $spec := .Files.Get "files/alerts.yml" | fromYaml }}
{{- $known := list }}
{{- range $group := $spec.groups }}
  {{- $kept := list }}
  {{- range $rule := $group.rules }}
    {{- $known = append $known $rule.alert }}
    {{- with $values.repositoryUrl }}
      {{- $_ := set $rule.annotations "runbook_url" (print (trimSuffix "/" .) "/" $rule.annotations.runbook_url) }}
    {{- end }}
    {{- if not (has $rule.alert $values.disabled) }}
      {{- $kept = append $kept $rule }}
    {{- end }}
  {{- end }}
  {{- $_ := set $group "rules" $kept }}
{{- end }}
{{- range $values.disabled }}
  {{- if not (has . $known) }}
    {{- fail (printf "prometheusRule.disabled: there is no alert %s. The alerts are %s." . (join ", " $known)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "reconciler.fullname" . | quote }}
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list . $values.additionalLabels) | nindent 4 }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
