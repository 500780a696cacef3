{{- if and (eq (include "reconciler.platform" .) "gke") (hasPrefix "system-" (.Values.priorityClassName | default "")) }}
# GKE admits a critical pod only in a namespace that has a quota for its class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "reconciler.fullname" . | quote }}
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ quote .Values.priorityClassName }}]
{{- end }}
