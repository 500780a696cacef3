"""Makes a file hang, fail or read as garbage, in the product's process only."""

import secrets

from tests.patches import faults
from tests.support.waiting import wait_until
from tests.workbench import files

HANG, FAIL, GARBAGE = FAULTS = "hang", "fail", "garbage"
NOISE = bytes(range(256)) * 9


class Switch:
    """A file that holds "FAULT TARGET" while a fault lasts. Whoever meets the fault makes FILE.reached."""

    def __init__(self, folder):
        self.path = folder / f"switch-{secrets.token_hex(4)}"
        self.patch = faults.files_follow(self.path)
        self._reached = self.path.with_suffix(".reached")
        self.path.with_suffix(".noise").write_bytes(NOISE)

    def on(self, fault, target=""):
        self._reached.unlink(missing_ok=True)
        files.write(self.path, f"{fault} {target}")

    def off(self):
        self.path.unlink(missing_ok=True)

    @property
    def fault(self):
        try:
            return self.path.read_text().partition(" ")[0]
        except FileNotFoundError:
            return None

    def reach(self):
        self._reached.touch()

    def wait_until_reached(self):
        wait_until(self._reached.exists, f"the daemon to meet the fault ({self.fault})")
