{{- if and .Values.rbac.create (include "reconciler.events" .) }}
# For the whole cluster, because an Event goes in the namespace of its pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "reconciler.fullname" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "reconciler.fullname" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "reconciler.fullname" . | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "reconciler.serviceAccount" . | quote }}
    namespace: {{ include "reconciler.namespace" . | quote }}
{{- end }}
