"""Stands in for NVIDIA's device plugin with its default strategy: `device_plugin.py UUID...`.

An allocation is only NVIDIA_VISIBLE_DEVICES, so the runtime never hears of the devices.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from protobuf import field, values

DIRECTORY = "/var/lib/kubelet/device-plugins"
ENDPOINT = "nvidia-gpu.sock"


def list_and_watch(request, context):
    yield b"".join(field(1, field(1, uuid.encode()) + field(2, b"Healthy")) for uuid in sys.argv[1:])
    threading.Event().wait()


def allocate(request, context):
    response = b""
    for container in values(request, 1):
        variable = field(1, b"NVIDIA_VISIBLE_DEVICES") + field(2, b",".join(values(container, 1)))
        response += field(1, field(1, variable))
    return response


def main():
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"unix://{DIRECTORY}/{ENDPOINT}")
    server.start()

    with grpc.insecure_channel(f"unix://{DIRECTORY}/kubelet.sock") as kubelet:
        request = field(1, b"v1beta1") + field(2, ENDPOINT.encode()) + field(3, b"nvidia.com/gpu")
        kubelet.unary_unary("/v1beta1.Registration/Register")(request, wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
