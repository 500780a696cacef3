{{/* The daemon's settings, as JSON: `config`, and what the other values imply. */}}
{{- define "reconciler.config" -}}
{{- $config := deepCopy .Values.config }}
{{- $paths := $config.paths }}
{{- $_ := set $config "dry_run" (or .Values.dryRun ($config.dry_run | default false)) }}
{{- $_ = set $config.kubernetes "events" (and .Values.events.enabled (dig "events" true $config.kubernetes)) }}
{{- if and (not $paths.driver_root) (not (has .Values.hostPaths.driverRoot (list "/run/nvidia/driver" "/"))) }}
  {{- $_ = set $paths "driver_root" (print $paths.root .Values.hostPaths.driverRoot) }}
{{- end }}
{{- if and (not $paths.toolkit_config) (eq (include "reconciler.platform" .) "talos") }}
  {{- $_ = set $paths "toolkit_config" (print $paths.root "/usr/local/etc/nvidia-container-runtime/config.toml") }}
{{- end }}
{{- $_ = set $config "http" ($config.http | default dict) }}
{{- range $setting, $secret := (include "reconciler.portSecrets" . | fromJson).secrets }}
  {{- if hasKey $config.http $setting }}
    {{- fail (printf "config.http.%s: the chart takes this file from the Secret %s. Leave it out, or turn that off in `token` or `tls`." $setting $secret.name) }}
  {{- end }}
  {{- $_ = set $config.http $setting (print "/port-credentials/" $secret.key) }}
{{- end }}
{{- toJson $config }}
{{- end }}

{{/* Not empty when Events are on. */}}
{{- define "reconciler.events" -}}
{{ if (include "reconciler.config" . | fromJson).kubernetes.events }}true{{ end }}
{{- end }}

{{- define "reconciler.toml" -}}
{{- $config := include "reconciler.config" . | fromJson }}
{{- include "reconciler.tomlKeys" (omit $config "paths" "kubernetes" "http" "cgroups") | trim }}

[paths]
{{- include "reconciler.tomlKeys" $config.paths }}

[kubernetes]
{{- include "reconciler.tomlKeys" $config.kubernetes }}
{{- with $config.http }}

[http]
{{- include "reconciler.tomlKeys" . }}
{{- end }}
{{- range $config.cgroups }}

[[cgroups]]
{{- include "reconciler.tomlKeys" . }}
{{- end }}
{{- end }}

{{/* JSON's strings, numbers and lists are TOML too. Helm 3's toToml would turn the GPU index 0 into 0.0. */}}
{{- define "reconciler.tomlKeys" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ toRawJson $value }}
{{- end }}
{{- end }}
