{{- define "reconciler.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "reconciler.fullname" -}}
{{- $name := include "reconciler.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "reconciler.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "reconciler.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "reconciler.fullname" .) }}
{{- end }}

{{- define "reconciler.selector" -}}
app.kubernetes.io/name: {{ include "reconciler.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A string, number or boolean as text. toString would make 1e+06 of a million. */}}
{{- define "reconciler.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* Takes a list: the root context, then more labels. None of them can replace the selector's. */}}
{{- define "reconciler.labels" -}}
{{- $root := first . }}
{{- $labels := dict
  "app.kubernetes.io/version" $root.Chart.AppVersion
  "app.kubernetes.io/managed-by" $root.Release.Service
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- $selector := include "reconciler.selector" $root | fromYaml }}
{{- range concat (list $root.Values.commonLabels) (rest .) (list $selector) }}
  {{- range $key, $value := . }}
    {{- $_ := set $labels $key (include "reconciler.text" $value) }}
  {{- end }}
{{- end }}
{{- toYaml $labels }}
{{- end }}
