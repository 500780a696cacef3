"""A network that holds only the guest and the servers that the test starts on the host."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from tests.rig.standins.system import checked, libc

HOST, GUEST, PODS = "10.0.0.1", "10.0.0.2", "10.244.0.0/24"
# The cluster IP of the `kubernetes` service. The API server listens on it, which stands in for kube-proxy.
API_SERVER = "10.96.0.1"

QEMU_OPTIONS = ("-netdev", "tap,id=link,ifname=guest,script=no,downscript=no")
QEMU_OPTIONS += ("-device", "virtio-net-pci,netdev=link,romfile=")

ON_THE_HOST = f"""
link set lo up
tuntap add guest mode tap
address add {HOST}/24 dev guest
address add {API_SERVER}/32 dev guest
link set guest up
route add {PODS} via {GUEST}
"""
IN_THE_GUEST = f"""
modprobe -a virtio_net veth
udevadm settle
device=$(ls /sys/class/net | grep ^e)
busybox ip address add {GUEST}/24 dev $device
busybox ip link set $device up
busybox ip route add default via {HOST}
"""

CLONE_NEWNET = 0x40000000


@contextmanager
def private_network() -> Iterator[None]:
    """Moves this thread, and so whatever it starts, into a new network namespace with the guest's tap."""
    with open("/proc/thread-self/ns/net") as original:
        checked(libc.unshare(CLONE_NEWNET), "unshare")
        try:
            subprocess.run(["ip", "-batch", "-"], input=ON_THE_HOST, text=True, check=True)
            yield
        finally:
            checked(libc.setns(original.fileno(), CLONE_NEWNET), "setns")
