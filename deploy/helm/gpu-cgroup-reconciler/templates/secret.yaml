{{- $token := (include "reconciler.portSecrets" . | fromJson).secrets.token_file }}
{{- if and $token (not (.Values.token | default dict).existingSecret) }}
{{- /* An upgrade keeps the token that is in the cluster. */}}
{{- $stored := lookup "v1" "Secret" (include "reconciler.namespace" .) $token.name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $token.name }}
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
data:
  {{ $token.key }}: {{ dig "data" $token.key "" $stored | default (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
