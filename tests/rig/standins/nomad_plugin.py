#!/usr/bin/python3 -IS
"""A stand-in for Nomad's NVIDIA device plugin, nomad-device-nvidia: install it in Nomad's plugin folder.

Like the real one, it offers each GPU by UUID, and a reservation is only NVIDIA_VISIBLE_DEVICES.
Unlike the other stand-ins it needs a library: grpcio, in /opt/grpcio.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

sys.path.insert(0, "/opt/rig")
sys.path.insert(0, "/opt/grpcio")

import grpc
from protobuf import field, values
from standins.system import gpus_in_pci_order

# Fields that are numbers: type = DEVICE in PluginInfoResponse, and healthy = true in DetectedDevice.
IS_DEVICE_PLUGIN, IS_HEALTHY = b"\x08\x03", b"\x10\x01"

stopped = threading.Event()


def plugin_info(request, context):
    return IS_DEVICE_PLUGIN + field(2, "v0.1.0") + field(3, "1.0.0") + field(4, "nvidia-gpu")


def fingerprint(request, context):
    devices = b"".join(field(4, field(1, gpu["GPU UUID"]) + IS_HEALTHY) for gpu in gpus_in_pci_order())
    yield field(1, field(1, "nvidia") + field(2, "gpu") + field(3, "Stand-in GPU") + devices)
    stopped.wait()


def stats(request, context):
    yield b""
    stopped.wait()


def reserve(request, context):
    variable = field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, b",".join(values(request, 1)))
    return field(1, field(1, variable))


def shut_down(request, context):
    stopped.set()
    return b""


def main():
    unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
    empty = unary(lambda request, context: b"")
    services = {
        "hashicorp.nomad.plugins.base.proto.BasePlugin": {
            "PluginInfo": unary(plugin_info),
            "ConfigSchema": empty,
            "SetConfig": empty,
        },
        "hashicorp.nomad.plugins.device.DevicePlugin": {
            "Fingerprint": stream(fingerprint),
            "Stats": stream(stats),
            "Reserve": unary(reserve),
        },
        "plugin.GRPCController": {"Shutdown": unary(shut_down)},
    }
    handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
    server = grpc.server(ThreadPoolExecutor(8), handlers)
    path = f"/run/rig/nomad-plugin-{os.getpid()}.sock"
    server.add_insecure_port(f"unix://{path}")
    server.start()
    # The handshake of HashiCorp's go-plugin: its own version, Nomad's, and where to connect.
    print(f"1|2|unix|{path}|grpc", flush=True)
    stopped.wait()
    server.stop(grace=1).wait()


if __name__ == "__main__":
    main()
