{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "reconciler.serviceAccount" . | quote }}
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
# The pod asks for its token itself, and only with Events on.
automountServiceAccountToken: false
{{- end }}
