"""The reconciler inside a rig, driven as an operator would."""

import contextlib
import json
import shutil
import signal
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from .image import CHECKOUT, SITE_PACKAGES, VENV
from .waiting import wait_until

CONFIG = "/etc/gpu-cgroup-reconciler/reconciler.toml"
UNIT = CHECKOUT / "systemd/gpu-cgroup-reconciler.service"
LAUNCHER = f"#!{VENV}/bin/python3\nimport sys\nfrom reconciler.cli import main\nsys.exit(main())\n"

# Kept from one rig to the next, so that only the files that changed are compiled again.
_bytecode = {}


@dataclass
class Report:
    """The outcome of `reconciler once --output json`."""

    status: int
    containers: list
    findings: list
    log: str

    def of(self, container):
        """The container's entry, or None if it is not listed."""
        return next((entry for entry in self.containers if entry["id"] == container.id), None)

    def codes(self, container=None):
        return {f["code"] for f in self.findings if container is None or f["container"] == container.id}


class Reconciler:
    def __init__(self, rig):
        self._rig = rig

    def install(self):
        """Lays the checkout's code out as its wheel does."""
        package = self._rig.path(f"{SITE_PACKAGES}/reconciler")
        shutil.copytree(CHECKOUT / "reconciler", package, ignore=shutil.ignore_patterns("__pycache__"))
        (package / "data").mkdir(exist_ok=True)
        shutil.copy(UNIT, package / "data")
        for name, code in _bytecode.items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_bytes(code)
        self._rig.run("python3", "-m", "compileall", "-q", f"{SITE_PACKAGES}/reconciler")
        _bytecode.update({path.relative_to(package): path.read_bytes() for path in package.rglob("*.pyc")})
        self._rig.write("/usr/local/bin/reconciler", LAUNCHER, 0o755)

    def configure(self, text="", **settings):
        """Replaces the default config file: top-level keys, then raw TOML."""
        self._rig.write(CONFIG, "".join(f"{key} = {json.dumps(v)}\n" for key, v in settings.items()) + text)

    def __call__(self, *arguments):
        return self._rig.run("reconciler", *arguments, check=False)

    def once(self, *options):
        done = self("once", "--output", "json", *options)
        assert done.stdout, f"no report, and exit status {done.returncode}:\n{done.stderr}"
        report = json.loads(done.stdout)
        return Report(done.returncode, report["containers"], report["findings"], done.stderr)

    def audit(self):
        return self.once("--dry-run")

    def start(self, *options):
        """`reconciler run`, once it has finished its first pass."""
        process = self._rig.spawn("reconciler", "run", *options)

        def ready():
            assert process.running, f"the daemon exited:\n{process.log}"
            return self.get("/readyz")[0] == 200

        wait_until(ready, lambda: f"/readyz:\n{process.log}")
        return process

    def get(self, route, *curl_options, port=19195):
        """The status and body of a request to the daemon. The status is 0 if nothing answers."""
        curl = ("curl", "--silent", "--max-time", "20", "--write-out", "\n%{http_code}", *curl_options)
        output = self._rig.run(*curl, f"http://127.0.0.1:{port}{route}", check=False).stdout
        body, _, status = output.rpartition("\n")
        return int(status), body

    def samples(self):
        status, body = self.get("/metrics")
        assert status == 200, f"/metrics answered {status}"
        return [sample for family in text_string_to_metric_families(body) for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the gpu_cgroup_`name` series that have these labels, or None if there is none."""
        values = [
            sample.value
            for sample in self.samples()
            if sample.name == f"gpu_cgroup_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


@contextlib.contextmanager
def paused(process):
    """Holds a process still: a hung engine, or a daemon kept back while a test looks at the damage."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
