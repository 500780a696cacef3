{{/*
The Secrets that guard the port, as JSON: {"secrets": {...}}, by the key of [http] that each one's file sets.
Each has a name and a key. `helm upgrade --reuse-values` from 0.2.0 has neither `token` nor `tls`.
*/}}
{{- define "reconciler.portSecrets" -}}
{{- $token := .Values.token | default dict }}
{{- $tls := .Values.tls | default dict }}
{{- $secrets := dict }}
{{- if dig "enabled" true $token }}
  {{- $name := $token.existingSecret | default (print (include "reconciler.fullname" .) "-token") }}
  {{- $_ := set $secrets "token_file" (dict "name" $name "key" "token") }}
{{- end }}
{{- with $tls.existingSecret }}
  {{- $_ := set $secrets "cert_file" (dict "name" . "key" "tls.crt") }}
  {{- $_ = set $secrets "key_file" (dict "name" . "key" "tls.key") }}
{{- end }}
{{- with $tls.clientCASecret }}
  {{- $_ := set $secrets "client_ca_file" (dict "name" . "key" "ca.crt") }}
{{- end }}
{{- toJson (dict "secrets" $secrets) }}
{{- end }}

{{/* Not empty when the port speaks TLS. */}}
{{- define "reconciler.tls" -}}
{{ if (include "reconciler.config" . | fromJson).http.cert_file }}true{{ end }}
{{- end }}
