"""What a kubelet leaves on a node: its checkpoint, and the annotations on its containers."""

import base64
import json

from .guest.protobuf import field

CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
GPU = "nvidia.com/gpu"
ENVS, MOUNTS, DEVICES, ANNOTATIONS, CDI_DEVICES = 1, 2, 3, 4, 5


def message(visible=None, mounts=(), devices=(), annotations=None, cdi=(), access="rw"):
    """A device plugin's ContainerAllocateResponse."""
    variables = {} if visible is None else {"NVIDIA_VISIBLE_DEVICES": visible}
    parts = [field(ENVS, field(1, key) + field(2, value)) for key, value in variables.items()]
    parts += [field(MOUNTS, field(1, path) + field(2, "/dev/null") + b"\x18\x01") for path in mounts]
    parts += [field(DEVICES, field(1, "/dev/x") + field(2, path) + field(3, access)) for path in devices]
    parts += [field(ANNOTATIONS, field(1, key) + field(2, text)) for key, text in (annotations or {}).items()]
    parts += [field(CDI_DEVICES, field(1, name)) for name in cdi]
    return b"".join(parts)


def encoded(answer):
    """A message as the kubelet saves it in AllocResp."""
    return base64.b64encode(answer).decode()


def response(*arguments, **options):
    """An AllocResp, from the arguments of message()."""
    return encoded(message(*arguments, **options))


def entry(uid, ids, answer=None, container="main", resource=GPU, form="map"):
    """`form` is "list" up to Kubernetes 1.19, then "map"."""
    return {
        "PodUID": uid,
        "ContainerName": container,
        "ResourceName": resource,
        "DeviceIDs": {"list": list(ids), "map": {"0": list(ids)}}[form],
        "AllocResp": response(",".join(ids)) if answer is None else answer,
    }


def checkpoint(*entries):
    return json.dumps({"Data": {"PodDeviceEntries": entries or None, "RegisteredDevices": {}}, "Checksum": 1})


def cri_annotations(uid, name="trainer", namespace="ml", container="main", kind="container"):
    keys = ("container-type", "container-name", "sandbox-uid", "sandbox-name", "sandbox-namespace")
    values = (kind, container, uid, name, namespace)
    return {f"io.kubernetes.cri.{key}": value for key, value in zip(keys, values, strict=True) if value}
