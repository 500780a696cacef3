"""Runs in the container. It makes the calls in its arguments, then one for each line of its input.

It prints its PID at the start, and one line of JSON after each call.
"""

import contextlib
import ctypes
import json
import os
import sys


def nvml_init():
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    return nvml.nvmlInit_v2(), nvml.nvmlErrorString


def cu_init():
    cuda = ctypes.CDLL("libcuda.so.1")
    return cuda.cuInit(0), None


def cuda_get_device_count():
    runtime = ctypes.CDLL(os.environ["CUDA_RUNTIME"])
    return runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int())), runtime.cudaGetErrorString


CALLS = {"nvmlInit": nvml_init, "cuInit": cu_init, "cudaGetDeviceCount": cuda_get_device_count}


def threads():
    """Maps the id of each but the first to its name."""
    found = {}
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            found[thread] = name.read().strip()
    return found


def held():
    """The nodes that it has open. The shim names each memfd after the node that it stands for."""
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # That of the listing itself.
            found.add(os.readlink(f"/proc/self/fd/{descriptor}").removeprefix("/memfd:").split()[0])
    return sorted(path for path in found if path.startswith("/dev/nvidia"))


def call(name):
    code, describe = CALLS[name]()
    if describe:
        describe.restype = ctypes.c_char_p
    message = describe and describe(code).decode()
    print(json.dumps({"code": code, "message": message, "threads": threads(), "held": held()}), flush=True)


if __name__ == "__main__":
    os.dup2(1, 2)  # In one stream, the shim's lines stay ahead of their result.
    print(os.getpid(), flush=True)
    for name in sys.argv[1:]:
        call(name)
    for line in sys.stdin:
        call(line.strip())
