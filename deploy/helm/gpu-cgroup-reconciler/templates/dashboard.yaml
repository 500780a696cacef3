{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "reconciler.fullname" . }}-dashboard
  namespace: {{ .Values.dashboard.namespace | default (include "reconciler.namespace" .) | quote }}
  labels: {{- include "reconciler.labels" (list . .Values.dashboard.labels) | nindent 4 }}
  {{- with .Values.dashboard.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  gpu-cgroup-reconciler.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
