"""What the stand-ins need from the system."""

import ctypes
import glob
import os

libc = ctypes.CDLL(None, use_errno=True)


def read(path):
    with open(path) as file:
        return file.read()


def checked(result, what):
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def number_of(node):
    rdev = os.stat(node).st_rdev
    return os.major(rdev), os.minor(rdev)


def gpus_in_pci_order():
    """The fields of each GPU's `information` file."""
    for path in sorted(glob.glob("/proc/driver/nvidia/gpus/*/information")):
        fields = (line.partition(":") for line in read(path).splitlines())
        yield {key: value.strip() for key, _, value in fields}
