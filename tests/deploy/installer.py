"""Installs packages on a node as an operator would, with dpkg or rpm, and counts systemd's reloads."""

from tests.support.crashes import assert_no_crash

from .support import NAME, UNIT

# On Debian, rpm's database does not know that glibc is there.
INSTALL = {"deb": "dpkg --force-confold --install", "rpm": "rpm --upgrade --replacepkgs --nodeps"}
REMOVE = {"deb": "dpkg --remove", "rpm": "rpm --erase"}
IS_INSTALLED = {"deb": "dpkg-query --status {} | grep -qx 'Status: install ok installed'", "rpm": "rpm -q {}"}

# systemd runs its generators on each reload.
COUNTER = "/etc/systemd/system-generators/count-reloads"
COUNT = "/run/reloads"

RUNNING = ("enabled", "active")


def leftovers(rig):
    return rig.sh("find /etc /opt /usr /run/systemd/system -name '*reconciler*'").split()


class Installer:
    """`sh` runs a script on the node and returns its output. `kind` is deb or rpm.

    The node has ours as /packages/new.KIND, the first release in /first, and triggers.py's in /triggers.
    """

    def __init__(self, sh, kind):
        self._sh, self.kind = sh, kind
        sh(
            f'mkdir -p "$(dirname {COUNTER})"; : >{COUNT}\n'
            f"printf '#!/bin/sh\\necho >>{COUNT}\\n' >{COUNTER}; chmod 755 {COUNTER}"
        )

    @property
    def reloads(self):
        return int(self._sh(f"wc -l <{COUNT}"))

    @property
    def state(self):
        return tuple(
            self._sh(f"systemctl is-enabled {UNIT} || true; systemctl is-active {UNIT} || true").split()
        )

    def install(self, *options):
        """Also upgrades, to the same version if need be. Returns what the operator sees."""
        said = self._install("/packages/new", *options)
        self._sh(IS_INSTALLED[self.kind].format(NAME))
        return said

    def install_first_release(self):
        """By force where the node lacks Python 3.11. Its daemon then cannot start."""
        return self._install("/first/first", *(["--force-depends"] if self.kind == "deb" else []))

    def add_trigger(self):
        self._install("/triggers/trigger")

    def install_bystander(self):
        self._install("/triggers/bystander")

    def remove(self):
        return self.run(f"{REMOVE[self.kind]} {NAME}")

    def age_unit(self):
        """Makes systemd hold another unit than the package's, as before an upgrade that changes it."""
        self.run(f"sed -i 's/^Description=.*/Description=Older/' /usr/lib/systemd/system/{UNIT}")
        self.run("systemctl daemon-reload")
        self._sh(f": >{COUNT}")

    def _install(self, stem, *options):
        return self.run(f"{INSTALL[self.kind]} {' '.join(options)} {stem}.{self.kind}")

    def run(self, command):
        """Returns what the operator sees."""
        # systemd rewrites the cgroups after it has answered, but before it answers the next call.
        said = self._sh(f"{command} 2>&1; systemctl show --property=Version >/dev/null")
        print(f"$ {command}\n{said}")
        assert "scriptlet failed" not in said
        assert_no_crash(said)
        return said
