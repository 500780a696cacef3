"""An Ansible connection into a rig, in place of ssh. RIG_COMMAND is the rig's command line, as JSON."""

import json
import os
import subprocess
from pathlib import Path

from ansible.errors import AnsibleError
from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: rig
short_description: Runs tasks in a rig
description: Runs tasks in a rig.
extends_documentation_fragment: [connection_pipelining]
"""


class Connection(ConnectionBase):
    transport = "rig"
    has_pipelining = True

    def _connect(self):
        self._connected = True
        return self

    def close(self):
        self._connected = False

    def exec_command(self, cmd, in_data=None, sudoable=True):
        return self._run("sh", "-c", cmd, data=in_data or b"")

    def put_file(self, in_path, out_path):
        self._checked("sh", "-c", 'cat >"$0"', out_path, data=Path(in_path).read_bytes())

    def fetch_file(self, in_path, out_path):
        Path(out_path).write_bytes(self._checked("cat", in_path))

    def _checked(self, *command, data=b""):
        status, output, errors = self._run(*command, data=data)
        if status:
            raise AnsibleError(f"{command} exited {status}: {errors}")
        return output

    def _run(self, *command, data):
        enter = json.loads(os.environ["RIG_COMMAND"])
        done = subprocess.run([*enter, *command], input=data, capture_output=True)
        return done.returncode, done.stdout, done.stderr
