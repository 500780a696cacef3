"""One real cgroup: its owner's writes, and the kernel's verdicts from inside it."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.guest import syscalls
from tests.support.probed import Probed

from . import files, shapes

PROBER = Path(__file__).with_name("prober.py")
BASE = shapes.allow("1:3", "1:5")
NVIDIA = sorted({*files.with_companions(0, 1, 2, 3), "195:254"})
CAPS = [f"511:{minor}" for minor in (1, 2, *files.INSTANCES)]
EVERY = [*NVIDIA, *CAPS, "234:3"]


class Cgroup(Probed):
    NUMBERS = NVIDIA

    def __init__(self, bench, name):
        self.bench = bench
        self.name = self.id = self.cgroup = name
        self.paths = {version: top / name.lstrip("/") for version, top in bench.tops.items()}
        self.version = min(self.paths)
        self.path = self.paths[self.version]
        self._held = None
        for path in self.paths.values():
            path.mkdir(parents=True, exist_ok=True)

    def is_entry(self, entry):
        """By cgroup, because a test may give two containers one id."""
        return entry["cgroup"] == self.name

    def child(self, name):
        return self.bench.cgroup(f"{self.name}/{name}")

    def start(self, mounts=(), program=sys.executable):
        """`mounts` are (source, target) pairs made as the hook does, or (source, target, "plain")."""
        command = [program, "-IS", PROBER, self.bench.nodes, *self.paths.values(), "--"]
        command += [part for source, target, *how in mounts for part in (*(how or ["hook"]), source, target)]
        self.start_probe(command, self.bench.probe_nodes)
        (self.bench.proc / str(self.process.pid)).symlink_to(f"/proc/{self.process.pid}")
        return self

    def start_sleeping(self):
        self.process = subprocess.Popen(["sleep", "3600"])
        for path in self.paths.values():
            (path / "cgroup.procs").write_text(str(self.process.pid))
        (self.bench.proc / str(self.process.pid)).symlink_to(f"/proc/{self.process.pid}")
        return self

    def write_pid_file(self):
        files.write(self.bundle / "init.pid", str(self.process.pid))
        return self

    def update_as_crun(self, rules=BASE):
        """From 1.28 it replaces the programs through O_PATH, and then writes the limits."""
        earlier, program = self.programs(), syscalls.load(shapes.runc(rules))
        syscalls.attach(self.path, program, opened=os.O_PATH)
        os.close(program)
        for number in earlier:
            syscalls.detach_by_id(self.path, number, opened=os.O_PATH)
        (self.path / "cgroup.max.depth").write_text("max")  # this tree has no controller's files
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            (self.bench.proc / str(self.process.pid)).unlink(missing_ok=True)
            self.process = None

    def remove(self):
        self.stop()
        self.detach()
        for path in self.paths.values():
            remove_tree(path)

    def tell(self, action):
        """Has its process do one of the things that prober.py lists."""
        assert self.ask(action) == "done"
        return self

    def write(self, name, rule):
        (self.paths[1] / name).write_text(str(rule))

    def deny(self, *numbers):
        """On v1, one at a time. This is how a cgroup with children loses devices: `a` is refused there."""
        for number in sorted(numbers):
            self.write("devices.deny", f"c {number} rwm")
        return self

    def set_access(self, numbers, rules=BASE):
        """Leaves it these NVIDIA devices, as a tool that edits the filter of a running container would."""
        if self.version == 2:
            self.replace_programs([*rules, *shapes.allow(*sorted(numbers), access="rw")])
            return self
        now = self.allowed(EVERY)
        for rule in shapes.allow(*sorted(numbers - now), access="rw"):
            self.write("devices.allow", rule)
        return self.deny(*now - numbers)

    def take(self, *numbers):
        """As an operator closes devices: by devices.deny on v1, and by editing DeviceAllow= on v2."""
        if self.version == 1:
            return self.deny(*numbers)
        return self.wipe([*BASE, *shapes.allow(*sorted(self.allowed(EVERY) - set(numbers)))])

    def as_root(self, script):
        """Runs a shell script in its mount namespace. It has one, with its own /dev, if it has any mount."""
        assert os.readlink(f"/proc/{self.process.pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
        subprocess.run(["nsenter", "-m", "-t", str(self.process.pid), "sh", "-ec", script], check=True)
        return self

    def mount(self, *names):
        """Mounts the host's nodes in the running container, as the hook does."""
        script = (
            "touch /dev/{0}; mount --bind {1}/{0} /dev/{0}; mount -o remount,bind,ro,nosuid,noexec /dev/{0}"
        )
        return self.as_root("\n".join(script.format(name, self.bench.dev) for name in names))

    def unmount(self, *names):
        return self.as_root("\n".join(f"umount /dev/{name}; rm /dev/{name}" for name in names))

    def attach(self, code, name="", flags=syscalls.MULTI):
        """As a runtime does: it lets go of the program at once."""
        program = syscalls.load(code, name)
        try:
            syscalls.attach(self.paths[2], program, flags)
        finally:
            os.close(program)

    def wipe_silently(self, program=None):
        """A writer that raises no event. `program` is one that it loaded earlier. Returns the undoing."""
        program = program or syscalls.load(shapes.systemd(BASE), "sd_devices")
        syscalls.attach(self.path, program, opened=os.O_PATH)
        self.detach(opened=os.O_PATH)
        self._held = program
        return lambda: syscalls.detach(self.path, program, opened=os.O_PATH)

    def create(self, rules=BASE, granted=()):
        """Sets the first filter up as runc does, and then adds the "MAJOR:MINOR" as the hook does."""
        by_hook = shapes.allow(*sorted(granted), access="rw")
        if 1 in self.paths:
            self.write("devices.deny", "a")
            for rule in (*rules, *by_hook):
                self.write("devices.allow", rule)
        else:
            self.attach(shapes.hooked(by_hook, shapes.runc(rules)) if by_hook else shapes.runc(rules))
        return self

    def erase(self):
        """A loss that leaves no trace of the hook's rules."""
        self.wipe() if self.version == 1 else self.replace_programs()
        return self

    def replace_programs(self, rules=BASE):
        """As runc rc94 and rc95 do on an update: one new program, and none of the others."""
        earlier = self.programs()
        self.attach(shapes.runc(rules))
        self.detach()
        for number in set(earlier) & set(self.programs()):
            with contextlib.suppress(FileNotFoundError):  # the daemon may drop its copy first
                syscalls.detach_by_id(self.paths[2], number)

    def programs(self):
        return syscalls.attached(self.paths[2])

    def filter(self):
        """A snapshot that differs after any write."""
        return [
            self.programs() if v == 2 else (p / "devices.list").read_text() for v, p in self.paths.items()
        ]

    def attributes(self):
        return os.listxattr(self.path)

    def wipe(self, rules=BASE, name="sd_devices", detach_first=False):
        """Applies a policy as systemd does. Up to 249 its program is nameless, and is detached first."""
        if 1 in self.paths:
            self.write("devices.deny", "a")
            for rule in rules:
                self.write("devices.allow", rule)
        if 2 in self.paths:
            if detach_first:
                self.detach()
            program = syscalls.load(shapes.systemd(rules), name)
            try:
                syscalls.attach(self.paths[2], program)
            except OSError:
                os.close(program)
                raise
            self.detach()
            self._held = program
        return self

    def detach(self, opened=os.O_RDONLY):
        if self._held is not None:
            with contextlib.suppress(FileNotFoundError):
                syscalls.detach(self.paths[2], self._held, opened)
            os.close(self._held)
            self._held = None


def remove_tree(top):
    deadline = time.monotonic() + 10
    while left := [path for path, _, _ in os.walk(top, topdown=False)]:
        try:
            for path in left:
                os.rmdir(path)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)
