"""The reconciler as it is installed in a rig or a guest, and as an operator drives it there."""

import json
import shutil

from .crashes import uncrashed
from .history import History, printed_by
from .images import CHECKOUT, VENV
from .metrics import Metrics
from .report import Report

CONFIG = "/etc/gpu-cgroup-reconciler/reconciler.toml"
UNIT = CHECKOUT / "systemd/gpu-cgroup-reconciler.service"
LAUNCHER = f"#!{VENV}/bin/python3\nimport sys\nfrom reconciler.cli import main\nsys.exit(main())\n"


def toml(table):
    """The lines of one table whose values are strings, paths, numbers, booleans or lists of those."""
    return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in table.items())


def copy_package(package):
    """Lays the checkout's code out as its wheel does."""
    shutil.copytree(CHECKOUT / "reconciler", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "data").mkdir(exist_ok=True)
    shutil.copy(UNIT, package / "data")


class Installed(Metrics):
    """Its metrics are those of whichever daemon has the default port, however that was started."""

    def __init__(self, node, **defaults):
        self.node, self._defaults = node, defaults
        self.request, self.wait_until = node.request, node.wait_until
        self.history = History(lambda *name: printed_by(self("history", "--output=json", *name)))

    def command(self):
        return ["reconciler"]

    def __call__(self, *arguments, **options):
        """Runs `reconciler`, and returns the finished process. The options are those of command()."""
        return uncrashed(self.node.execute(*self.command(**options), *arguments), self.expected_crash)

    def configure(self, text="", **settings):
        """Replaces the default config file: top-level keys, then raw TOML."""
        self.node.write(CONFIG, toml(self._defaults | settings) + text)

    def once(self, *options):
        return Report.printed_by(self("once", "--output", "json", *options), self.expected_crash)

    def audit(self):
        return self.once("--dry-run")

    def status(self):
        return Report.printed_by(self("status", "--output", "json"), self.expected_crash)
