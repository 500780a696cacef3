nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
commonLabels: {}

events:
  enabled: true

serviceAccount:
  create: true
  name: ""
  annotations: {}

rbac:
  create: true
