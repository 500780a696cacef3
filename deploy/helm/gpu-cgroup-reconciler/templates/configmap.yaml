apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "reconciler.fullname" . | quote }}
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
data:
  reconciler.toml: |
    {{- include "reconciler.toml" . | nindent 4 }}
