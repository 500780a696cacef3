{{- if and .Values.rbac.create (eq (include "reconciler.platform" .) "openshift") }}
# `privileged` is the stock SCC that admits the pod's capabilities. It does not make the container privileged.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "reconciler.fullname" . }}-scc
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "reconciler.fullname" . }}-scc
  namespace: {{ include "reconciler.namespace" . | quote }}
  labels: {{- include "reconciler.labels" (list .) | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "reconciler.fullname" . }}-scc
subjects:
  - kind: ServiceAccount
    name: {{ include "reconciler.serviceAccount" . | quote }}
    namespace: {{ include "reconciler.namespace" . | quote }}
{{- end }}
