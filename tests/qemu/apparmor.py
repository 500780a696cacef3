"""What AppArmor does in a guest that was booted with it."""

import errno
import re

from tests.qemu.machine import wait_for

# The runtimes' profiles deny this file. Without them it opens, because /dev/null is mounted over it.
FORBIDDEN = "/proc/kcore"
BUS = "org.freedesktop.DBus /org/freedesktop/DBus org.freedesktop.DBus"
ASK_SYSTEMD = "busctl call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.DBus.Peer Ping"


def profile_of(machine, pid):
    return machine.read(f"/proc/{pid}/attr/apparmor/current").strip()


def denials(machine):
    """Those of the kernel and of dbus-daemon since the boot, apart from those that we cause on purpose."""
    lines = machine.run("journalctl -q -o cat; dmesg").splitlines()
    return [line for line in lines if 'apparmor="DENIED"' in line and FORBIDDEN not in line]


def assert_confined(container, profile):
    """The profile is enforced, and a denial reaches the log, so that an empty log means something."""
    machine = container.node
    assert profile_of(machine, container.pid) == f"{profile} (enforce)"
    assert int(machine.call("ask", container.pid, f"open {FORBIDDEN}")) == errno.EACCES
    logged = rf'apparmor="DENIED".* name="{FORBIDDEN}" pid={container.pid} '
    wait_for(lambda: re.search(logged, machine.run("dmesg")), "the denial in the kernel's log", 60)


def mediates_dbus(machine):
    """dbus-daemon does so only if the kernel has rules for it."""
    is_mediating = '"AppArmor"' in machine.run(f"busctl get-property {BUS} Features")
    has_rules = machine.attempt("test -e /sys/kernel/security/apparmor/features/dbus/mask").returncode == 0
    assert is_mediating == has_rules
    return is_mediating


def may_call_systemd(machine, profile):
    return machine.attempt(f"aa-exec --profile={profile} -- {ASK_SYSTEMD}").returncode == 0
