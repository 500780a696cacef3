"""The container toolkit in a rig: the stand-ins, or an installed copy of NVIDIA's."""

import shutil

from tests.support.engines import COMPANIONS, HOOK, RUNTIME, cdi_spec
from tests.support.product import toml

from . import libraries
from .sandbox import HERE
from .standins.driver import GPUS
from .standins.request import CONFIG

CLI = "/usr/bin/nvidia-container-cli"
CDI_SPEC = "/etc/cdi/nvidia.yaml"
STANDINS = {"hook.py": HOOK, "runtime.py": RUNTIME, "cli.py": CLI}


class Toolkit:
    """`root` is an installed copy, or None for the stand-ins."""

    def __init__(self, rig, root):
        self._rig, self._root = rig, root

    def install(self):
        if self._root is None:
            for source, target in STANDINS.items():
                self._copy_program(HERE / "standins" / source, target)
            return
        for program in self._root.glob("usr/bin/nvidia-c*"):
            self._copy_program(program, f"/usr/bin/{program.name}")
        for library in self._root.glob("usr/lib*/**/libnvidia-container*.so.1"):
            if "debug" not in library.relative_to(self._root).parts:
                shutil.copyfile(library, self._rig.path(f"{libraries.FOLDER}/{library.name}"))
        self._rig.path(CLI).rename(self._rig.path(f"{CLI}.real"))
        self._copy_program(HERE / "cli_wrapper.py", CLI)
        self.configure()

    def configure(self, *, mode="auto", hardened=False, lists_by_mount=False, no_cgroups=False, swarm=False):
        """Replaces the toolkit's config. `hardened` refuses the variable to unprivileged containers."""
        sections = {
            "": {
                "accept-nvidia-visible-devices-envvar-when-unprivileged": not hardened,
                "accept-nvidia-visible-devices-as-volume-mounts": lists_by_mount,
                **({"swarm-resource": "DOCKER_RESOURCE_GPU"} if swarm else {}),
            },
            "[nvidia-container-cli]": {
                "ldconfig": "@/sbin/ldconfig",
                "load-kmods": False,
                "no-cgroups": no_cgroups,
            },
            "[nvidia-container-runtime]": {"mode": mode, "runtimes": ["runc"]},
        }
        self._rig.write(CONFIG, "".join(f"{header}\n{toml(table)}" for header, table in sections.items()))

    def generate_cdi_spec(self):
        if self._root:
            self._rig.run("nvidia-ctk", "cdi", "generate", f"--output={CDI_SPEC}")
            return
        paths = {name: [gpu.path] for gpu in GPUS for name in (str(gpu.index), gpu.uuid)}
        paths["all"] = [gpu.path for gpu in GPUS]
        self._rig.write(CDI_SPEC, cdi_spec(paths, sorted([*COMPANIONS, "/dev/nvidia-modeset"])))

    def _copy_program(self, source, target):
        shutil.copyfile(source, self._rig.path(target))
        self._rig.path(target).chmod(0o755)
