{{/*
The node's directories, as JSON: {"mounts": [...]}. Each has a name, a path on the node and a hostPath type.
It is read-only unless `writable`, and appears at its own path under /host unless `at` says otherwise.
`follow` passes the node's mounts and unmounts on, or the pod would pin the mounts of containers that are gone.
*/}}
{{- define "reconciler.hostMounts" -}}
{{- $paths := .Values.config.paths }}
{{- $node := .Values.hostPaths }}
{{- $platform := include "reconciler.platform" . }}

{{- /* Talos runs the kubelet in a container without the node's /var/lib. With no type, containerd makes it. */}}
{{- $historyType := eq $platform "talos" | ternary "" "DirectoryOrCreate" }}
{{- $history := $paths.history | default (print $paths.root "/var/lib/gpu-cgroup-reconciler") }}
{{- $checkpoint := print $paths.root "/var/lib/kubelet/device-plugins" }}
{{- /*
All of /run, because a socket mounted alone goes stale when its server restarts. All of /usr and /etc, because
NVIDIA's directories there may appear later, and mounting a missing one would create it, or fail if read-only.
*/}}
{{- $mounts := list
  (dict "name" "cgroup" "path" "/sys/fs/cgroup" "type" "Directory" "writable" true)
  (dict "name" "history" "path" $node.history "type" $historyType "writable" true "at" $history)
  (dict "name" "run" "path" "/run" "type" "Directory" "follow" true)
  (dict "name" "dev" "path" "/dev" "type" "Directory")
  (dict "name" "usr" "path" "/usr" "type" "Directory")
  (dict "name" "etc" "path" "/etc" "type" "Directory")
  (dict "name" "checkpoint" "path" $node.devicePlugins "type" "DirectoryOrCreate" "at" $checkpoint) }}

{{- if include "reconciler.events" . }}
  {{- $logs := $paths.pod_logs | default (print $paths.root "/var/log/pods") }}
  {{- $mounts = append $mounts (dict "name" "pod-logs" "path" $node.podLogs "type" "Directory" "at" $logs) }}
{{- end }}

{{- $more := list
  (dict "name" "driver-root" "path" $node.driverRoot "type" "DirectoryOrCreate" "follow" true)
  (dict "name" "toolkit" "path" $node.toolkit "type" "DirectoryOrCreate") }}
{{- if eq $platform "openshift" }}
  {{- /* On CoreOS, /usr/local is a link to this. */}}
  {{- $more = append $more (dict "name" "usr-local" "path" "/var/usrlocal" "type" "DirectoryOrCreate") }}
{{- else if eq $platform "microk8s" }}
  {{- $state := "/var/snap/microk8s/common/run" }}
  {{- $more = append $more (dict "name" "microk8s" "path" $state "type" "Directory" "follow" true) }}
{{- end }}
{{- /* Each of those is needed only if no other mount shows it. */}}
{{- range $wanted := $more }}
  {{- /* A driver that is installed on the node itself is in /dev and /usr. */}}
  {{- $shown := eq $wanted.path "/" }}
  {{- range $mounts }}
    {{- $shown = or $shown (and (not .at) (hasPrefix (print .path "/") (print $wanted.path "/"))) }}
  {{- end }}
  {{- if not $shown }}
    {{- $mounts = append $mounts $wanted }}
  {{- end }}
{{- end }}

{{- range .Values.extraHostVolumes }}
  {{- $mounts = append $mounts (dict "name" .name "path" .hostPath "type" "Directory" "follow" true) }}
{{- end }}
{{- toJson (dict "mounts" $mounts) }}
{{- end }}
