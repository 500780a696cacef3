{{- define "reconciler.platform" -}}
{{- if ne .Values.platform "auto" }}
  {{- .Values.platform }}
{{- else if .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
  openshift
{{- else if or (contains "-gke" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "networking.gke.io/v1") -}}
  gke
{{- else -}}
  generic
{{- end }}
{{- end }}
