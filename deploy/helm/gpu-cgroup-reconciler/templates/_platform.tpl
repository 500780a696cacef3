{{- define "reconciler.platform" -}}
{{- if ne .Values.platform "auto" }}
  {{- .Values.platform }}
{{- else if .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
  openshift
{{- else if contains "-gke" .Capabilities.KubeVersion.Version -}}
  gke
{{- else -}}
  generic
{{- end }}
{{- end }}
