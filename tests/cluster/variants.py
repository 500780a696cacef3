"""Values that operators would set. Together they reach every template and every branch in one."""

import functools

from .chart import Rendered

EVERY_KEY = {
    "dry_run": True,
    "prevent": False,
    "grant": "major",
    "listen": "[::]:9500",
    "sweep_interval": 0.5,
    "exclude": ["kube-system/*", 'a "quoted" \\ <name> & é\n#'],
    "repair_isolated": False,
    "observer": False,
    "restart_processes": False,
    "restart_grace": 2.5,
    "repair_lxc": True,
    "source_timeout": 1e-7,
    "history_days": 36500,
    "history_megabytes": 100_000,
    "public_status": "full",
    "log_level": "debug",
    "log_format": "json",
    "paths": {
        "root": "/node",
        "proc": "/proc",
        "cgroup": "/node/sys/fs/cgroup",
        "dev": "/node/dev",
        "driver_root": "/node/run/driver",
        "checkpoint": "/node/run/checkpoint",
        "pod_logs": "/logs",
        "unhealthy_devices": "/node/etc/unhealthy.json",
        "toolkit_config": "/node/etc/toolkit.toml",
        "docker_socket": "/node/run/other.sock",
        "dbus_socket": "/node/run/bus",
        "history": "/history",
        "cdi": [],
        "bundles": ["/node/run/bundles/{id}"],
        "nvml_library": "/node/usr/lib/libnvidia-ml.so.1",
        "runc": "/node/usr/bin/runc",
    },
    "kubernetes": {"events": True, "kubeconfig": "/node/etc/kubernetes/kubelet.conf", "defer_to_host": False},
    "http": {name: f"/node/etc/{name}" for name in ("token_file", "cert_file", "key_file", "client_ca_file")},
    "cgroups": [{"match": "/slurm/*/job_*", "gpus": [0, "nvidia1"]}, {"match": "/mesos/*"}],
}

MONITORING = {name: {"enabled": True} for name in ("podMonitor", "prometheusRule", "dashboard")}

SITE = {
    "image": {"repository": "localhost:5000/gpu/reconciler", "digest": "sha256:" + "0" * 64},
    "imagePullSecrets": [{"name": "pull"}],
    "token": {"existingSecret": "123"},
    "nameOverride": "keeper",
    "fullnameOverride": "123",
    "commonLabels": {"team": "gpu", "app.kubernetes.io/name": "ignored"},
    "podLabels": {"tier": 1},
    "podAnnotations": {"prometheus.io/scrape": True},
    "nodeSelector": {"nvidia.com/gpu.present": True},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}]
            }
        }
    },
    "priorityClassName": "system-cluster-critical",
    "runtimeClassName": "runc",
    "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1},
    "resources": {"limits": {"memory": "512Mi"}},
    "podSecurityContext": {"runAsGroup": 0},
    "serviceAccount": {"name": "own", "annotations": {"owner": "gpu"}},
    "hostPaths": {"history": "/mnt/history", "devicePlugins": "/data/plugins", "podLogs": "/data/logs"},
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "extraHostVolumes": [{"name": "storage", "hostPath": "/var/lib/containers"}],
    "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
    "podMonitor": {
        "enabled": True,
        "additionalLabels": {"release": "prometheus"},
        "scrapeTimeout": "5s",
        "relabelings": [{"targetLabel": "site", "replacement": "a"}],
        "metricRelabelings": [{"action": "drop", "sourceLabels": ["__name__"], "regex": "python_.*"}],
    },
    "prometheusRule": {
        "enabled": True,
        "disabled": ["GpuCgroupCheckError"],
        "repositoryUrl": "file:///repo/",
    },
    "dashboard": {"enabled": True, "namespace": "default", "annotations": {"grafana_folder": "GPU"}},
}

CLIENT = {
    "cert": {"secret": {"name": "scraper", "key": "tls.crt"}},
    "keySecret": {"name": "scraper", "key": "tls.key"},
}
TLS = {
    "token": {"enabled": False},
    "tls": {"existingSecret": "serving", "clientCASecret": "scraper"},
    "podMonitor": {"enabled": True, "tlsConfig": CLIENT},
}

OPERATOR_ELSEWHERE = "/home/kubernetes/bin/nvidia"
OWN_ACCOUNT = {"create": False, "name": "own"}
REMOVED = ("resources", "tolerations", "nodeSelector", "podAnnotations", "livenessProbe", "priorityClassName")

# The values, then Helm's flags.
VARIANTS = {
    "default": ({},),
    "observe": ({"dryRun": True},),
    "no-events": ({"events": {"enabled": False}},),
    "privileged": ({"securityContext": {"privileged": True}},),
    "monitoring": (MONITORING,),
    "every-key": ({"config": EVERY_KEY, "token": {"enabled": False}},),
    "open": (MONITORING | {"token": {"enabled": False}},),
    "tls": (TLS,),
    "site": (SITE,),
    "bare": (dict.fromkeys(REMOVED) | {"rbac": {"create": False}, "serviceAccount": OWN_ACCOUNT},),
    "openshift": ({}, "--api-versions=security.openshift.io/v1"),
    "gke": (
        {"hostPaths": {"driverRoot": OPERATOR_ELSEWHERE, "toolkit": OPERATOR_ELSEWHERE}},
        "--kube-version=v1.33.5-gke.1200000",
        # Helm 3.19.0 drops the version's suffix.
        "--api-versions=networking.gke.io/v1",
    ),
    "talos": ({"platform": "talos"},),
    "microk8s": ({"platform": "microk8s"},),
    "k3s-1.29": ({}, "--kube-version=v1.29.4+k3s1"),
}


@functools.cache
def variant(name):
    return Rendered(*VARIANTS[name])
