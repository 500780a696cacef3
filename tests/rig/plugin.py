"""NVIDIA's real device plugin, asked as a kubelet would ask it."""

import json
import shutil
import struct
from dataclasses import dataclass

from tests.support import checkpoint
from tests.support.checkpoint import ANNOTATIONS, CDI_DEVICES, DEVICES, ENVS, GPU, MOUNTS
from tests.support.guest.protobuf import field, text, values

from . import installed
from .engines import wait_for_socket

PROGRAM = "/usr/bin/nvidia-device-plugin"
SOCKETS = "/var/lib/kubelet/device-plugins"


@dataclass(frozen=True)
class Answer:
    """`message` is a ContainerAllocateResponse, which the kubelet saves as AllocResp."""

    resource: str
    ids: tuple
    message: bytes

    @classmethod
    def by_variable(cls, ids):
        """The plugin's default answer, less the variables that switch on other devices."""
        return cls(GPU, tuple(ids), checkpoint.message(",".join(ids)))

    def ctr_options(self):
        """What the kubelet and the CRI plugin make of it."""
        for entry in values(self.message, ENVS):
            yield f"--env={text(entry, 1)}={text(entry, 2)}"
        for mount in values(self.message, MOUNTS):
            yield f"--mount=type=bind,src={text(mount, 2)},dst={text(mount, 1)},options=rbind:ro"
        for device in values(self.message, DEVICES):
            yield f"--device={text(device, 2)}"
        for entry in values(self.message, ANNOTATIONS):
            yield f"--annotation={text(entry, 1)}={text(entry, 2)}"
        # The rig's containerd has no CDI, so NVIDIA's runtime is asked to make the same edits.
        for number, device in enumerate(values(self.message, CDI_DEVICES)):
            yield f"--annotation=cdi.k8s.io/device{number}={text(device, 1)}"


def allocate(rig, ids, *options, resource=GPU, config=None):
    """Starts the plugin with these options, takes its answer for one container, and stops it."""
    if not rig.path(PROGRAM).exists():
        shutil.copy(installed.device_plugin(), rig.path(PROGRAM))
    rig.write(f"{SOCKETS}/config.json", json.dumps({"version": "v1", **(config or {})}))
    fixed = ("--kubelet-socket=", "--container-driver-root=/", f"--config-file={SOCKETS}/config.json")
    process = rig.spawn(PROGRAM, *fixed, *options)
    try:
        socket = f"{SOCKETS}/nvidia-{resource.partition('/')[2]}.sock"
        wait_for_socket(rig, process, socket)
        request = field(1, b"".join(field(1, id.encode()) for id in ids))
        (message,) = values(_call(rig, socket, "Allocate", request), 1)
    finally:
        process.stop()
    return Answer(resource, tuple(ids), message)


def _call(rig, socket, method, request):
    """A unary gRPC call is one HTTP/2 request, with five bytes of framing before each message."""
    rig.path("/run/rig/request").write_bytes(struct.pack(">BI", 0, len(request)) + request)
    headers = rig.sh(
        'curl --silent --show-error --http2-prior-knowledge --unix-socket "$1" --dump-header - '
        "--header 'content-type: application/grpc' --header 'te: trailers' "
        '--data-binary @/run/rig/request --output /run/rig/response "$2"',
        socket,
        f"http://localhost/v1beta1.DevicePlugin/{method}",
    )
    assert "grpc-status: 0" in headers, headers
    return rig.path("/run/rig/response").read_bytes()[5:]
