"""The real ansible-playbook, on the host, with a rig as its only node."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.rig.image import CHECKOUT
from tests.support.crashes import assert_no_crash

ANSIBLE = CHECKOUT / "deploy/ansible"
ROLE = "gpu_cgroup_reconciler"
# ANSIBLE_BIN names the folder with another release's programs.
BIN = Path(os.environ.get("ANSIBLE_BIN") or Path(sys.executable).parent)


def environment(home):
    """Nothing of the user's own Ansible settings, and no file outside `home`."""
    return {
        "PATH": f"{BIN}:{os.defpath}",
        "HOME": str(home),
        "ANSIBLE_HOME": str(home),
        "ANSIBLE_CONFIG": str(home / "ansible.cfg"),
        "LC_ALL": "C.UTF-8",
    }


class Play(NamedTuple):
    output: str
    changed: int


class Controller:
    def __init__(self, rig, home):
        self._rig, self._home = rig, home
        rig.run("mkdir", "-p", "/root/.ansible/tmp")  # Ansible warns when a module has to make it.
        plugins = CHECKOUT / "tests/rig/connection"
        (home / "ansible.cfg").write_text(
            f"[defaults]\nconnection_plugins = {plugins}\n[connection]\npipelining = true\n"
        )
        node = "rig ansible_connection=rig ansible_user=root ansible_python_interpreter=/usr/bin/python3"
        (home / "inventory").write_text(f"[gpu_nodes]\n{node}\n")

    def role(self, *options, fails=False, **variables):
        """Runs the example playbook. The variables' names lack the role's prefix."""
        named = {f"{ROLE}_{name}": value for name, value in variables.items()}
        extra = f"--extra-vars={json.dumps(named, default=str)}"
        return self._play(ANSIBLE / "playbook.yml", extra, *options, fails=fails)

    def tasks(self, *tasks):
        playbook = self._home / "tasks.yml"
        playbook.write_text(json.dumps([{"hosts": "gpu_nodes", "gather_facts": False, "tasks": tasks}]))
        return self._play(playbook, fails=False)

    def _play(self, *arguments, fails):
        done = subprocess.run(
            [BIN / "ansible-playbook", f"--inventory={self._home}/inventory", *arguments],
            env=environment(self._home) | {"RIG_COMMAND": json.dumps(self._rig.command())},
            cwd=self._home,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        print(f"$ ansible-playbook {arguments}\n{done.stdout}")
        assert done.returncode == (2 if fails else 0), done.stdout[-4000:]
        assert re.findall(r"\[WARNING\].*", done.stdout) == []
        assert_no_crash(done.stdout)
        self._rig.settle()
        return Play(done.stdout, int(re.findall(r" changed=(\d+) ", done.stdout)[-1]))
