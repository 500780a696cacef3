"""LXC, Incus and systemd-nspawn in a rig. Every container only sleeps."""

from tests.rig import GPUS, Container, wait_until
from tests.rig.engines import ROOTFS, SLEEP

CONTROL_PATHS = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


class SystemContainer(Container):
    """Its id in a report is the cgroup that its manager made, which may be above that of its processes."""

    def __init__(self, rig, top, name, pid):
        super().__init__(rig, top, name, pid, ("true",))


def make_root(rig, name):
    root = f"/var/lib/rig/roots/{name}"
    rig.sh(f'mkdir -p "$1/usr/lib"; cp -a {ROOTFS}/. "$1"; echo ID=busybox >"$1/usr/lib/os-release"', root)
    rig.write(f"{root}/sbin/init", f"#!/bin/sh\nexec {' '.join(SLEEP)}\n", 0o755)
    return root


class Lxc:
    # The default rules of a privileged container, in short.
    RULES = (
        "c *:* m",
        "b *:* m",
        "c 1:3 rwm",
        "c 1:5 rwm",
        "c 1:9 rwm",
        "c 5:0 rwm",
        "c 5:2 rwm",
        "c 136:* rwm",
    )

    def __init__(self, rig):
        self._rig = rig

    def run(self, name, rules=(), nodes=(), *, as_proxmox=False, below="", config=()):
        """`rules` are its devices.allow lines, and the host's `nodes` are bind-mounted in it.

        `config` has more lines about devices, such as "deny = c 1:1 r".
        """
        key = "lxc.cgroup.devices" if self._rig.version == 1 else "lxc.cgroup2.devices"
        lines = [
            f"lxc.rootfs.path = dir:{make_root(self._rig, name)}",
            "lxc.net.0.type = empty",
            "lxc.apparmor.profile = unconfined",
            "lxc.mount.auto = proc",
            "lxc.pty.max = 8",
            *([f"lxc.cgroup.dir = {below[1:]}"] if below else []),
            f"{key}.deny = a",
            *(f"{key}.allow = {rule}" for rule in (*self.RULES, *rules)),
            *(f"{key}.{line}" for line in config),
            *(f"lxc.mount.entry = {path} {path[1:]} none bind,optional,create=file" for path in nodes),
        ]
        if as_proxmox:
            lines += [
                f"lxc.cgroup.dir.monitor = lxc.monitor/{name}",
                f"lxc.cgroup.dir.container = lxc/{name}",
                "lxc.cgroup.dir.container.inner = ns",
            ]
        self._rig.write(f"/var/lib/lxc/{name}/config", "\n".join(lines) + "\n")
        log = f"/run/rig/lxc-{name}.log"
        self._rig.sh(f"lxc-start --name {name} --logfile {log} || {{ cat {log}; exit 1; }}")
        pid = self._rig.sh(f"lxc-info --name {name} --pid --no-humanize")
        return SystemContainer(
            self._rig, f"/lxc/{name}" if as_proxmox else f"{below}/lxc.payload.{name}", name, pid
        )

    def change(self, container, verb, rule):
        self._rig.run("lxc-cgroup", "--name", container.name, f"devices.{verb}", rule)


class Incus:
    def __init__(self, rig):
        self._rig = rig
        rig.allow_user_namespaces()
        self._list_gpus_in_sysfs()
        # Without the variable it tries to download a list of instance types.
        rig.spawn("env", "INCUS_SKIP_INSTANCE_TYPES=true", "/usr/libexec/incus/incusd")
        self("admin", "waitready")
        self("config", "set", "images.auto_update_interval=0")
        self("storage", "create", "default", "dir")
        self("profile", "device", "add", "default", "root", "disk", "path=/", "pool=default")
        make_root(rig, "image/rootfs")
        rig.write(
            "/var/lib/rig/roots/image/metadata.yaml",
            f"architecture: {rig.sh('uname -m')}\ncreation_date: 1\n",
        )
        rig.sh("tar -C /var/lib/rig/roots/image -cf /run/rig/image.tar metadata.yaml rootfs")
        self("image", "import", "/run/rig/image.tar", "--alias=busybox")

    def _list_gpus_in_sysfs(self):
        """The part of the driver stand-in that only Incus reads."""
        script = (
            "mount -t tmpfs tmpfs /sys/bus/pci; cd /sys/bus/pci; mkdir -p devices drivers/nvidia\n"
            "for bus; do\n"
            "    mkdir devices/$bus; echo 0x030200 >devices/$bus/class; echo 0x10de >devices/$bus/vendor\n"
            "    ln -s ../../drivers/nvidia devices/$bus/driver\n"
            "done"
        )
        self._rig.sh(script, *(gpu.bus for gpu in GPUS))

    def __call__(self, *arguments):
        return self._rig.run("incus", *arguments).stdout

    def run(self, name, *gpus, privileged=True):
        self("init", "busybox", name, f"--config=security.privileged={str(privileged).lower()}")
        for gpu in gpus:
            self.attach(name, gpu)
        self._rig.sh(f"incus start {name} || {{ incus info --show-log {name}; exit 1; }}")
        pid = self("list", name, "--format=csv", "--columns=p").strip()
        return SystemContainer(self._rig, f"/lxc.payload.{name}", name, pid)

    def attach(self, name, gpu):
        self("config", "device", "add", name, f"gpu{gpu.index}", "gpu", f"pci={gpu.bus}")

    def detach(self, name, gpu):
        self("config", "device", "remove", name, f"gpu{gpu.index}")


class Nspawn:
    def __init__(self, rig):
        self._rig = rig

    def run(self, name, bound, allowed):
        """From a shell, which gives it a scope."""
        options = [f"--bind={path}" for path in bound] + [
            f"--property=DeviceAllow={path} rw" for path in allowed
        ]
        root = make_root(self._rig, name)
        self._rig.spawn("systemd-nspawn", "-q", "-D", root, "-M", name, "--console=passive", *options, *SLEEP)
        return self._started(name)

    def start_service(self, name, bound, allowed):
        """As `machinectl start` does, except that the container has no systemd to boot."""
        binds = " ".join(f"--bind={path}" for path in bound)
        command = (
            f"systemd-nspawn -q --keep-unit -D {make_root(self._rig, name)} -M %i {binds} {' '.join(SLEEP)}"
        )
        lines = [
            "[Service]",
            "ExecStart=",
            f"ExecStart={command}",
            *(f"DeviceAllow={path} rw" for path in allowed),
        ]
        self._rig.write(f"/etc/systemd/system/systemd-nspawn@{name}.service.d/gpu.conf", "\n".join(lines))
        self._rig.sh("ln -sf /dev/null /etc/systemd/system/modprobe@.service")
        self._rig.systemctl("start", f"systemd-nspawn@{name}")
        return self._started(name)

    def start_own_service(self, name, bound):
        """In a service whose policy allows none of the nodes."""
        properties = (
            "Delegate=yes",
            "DevicePolicy=closed",
            "DeviceAllow=/dev/net/tun rwm",
            "DeviceAllow=/dev/fuse rwm",
        )
        self._rig.run(
            "systemd-run", f"--unit={name}", *(f"--property={each}" for each in properties),
            "systemd-nspawn", "-q", "--keep-unit", "-D", make_root(self._rig, name), "-M", name,
            *(f"--bind={path}" for path in bound), *SLEEP,
        )  # fmt: skip
        container = self._started(name)
        container.id = container.cgroup
        return container

    def _started(self, name):
        def show(key):
            return self._rig.run("machinectl", "show", name, "--value", "-p", key, check=False).stdout.strip()

        def runs():
            return (pid := show("Leader")) and self._rig.read(f"/proc/{pid}/comm") == "sleep\n"

        wait_until(runs, f"the machine {name} to start")
        unit = show("Unit")
        container = SystemContainer(self._rig, f"/machine.slice/{unit}", name, show("Leader"))
        container.unit = unit
        return container
