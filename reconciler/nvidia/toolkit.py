"""The NVIDIA Container Toolkit's config, as far as it decides what the hook did."""

import os

from reconciler.config import Paths
from reconciler.errors import UnreadableError, reason
from reconciler.model import Toolkit
from reconciler.sources.files import MIB, parse_toml, read_text

# The GPU Operator keeps a config beside its own copy of the hook.
_BESIDE_HOOK = ".config/nvidia-container-runtime/config.toml"


def read_toolkit(paths: Paths, hook: str = "") -> Toolkit:
    places = [paths.on_host(f"{os.path.dirname(hook)}/{_BESIDE_HOOK}")] if hook else []
    for path in (*places, paths.toolkit_config):
        try:
            settings = parse_toml(read_text(path, MIB))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, UnreadableError) as error:
            raise UnreadableError(f"cannot read the toolkit's config {path}: {reason(error)}") from error
        cli = settings.get("nvidia-container-cli")
        return Toolkit(
            no_cgroups=isinstance(cli, dict) and cli.get("no-cgroups") is True,
            accepts_unprivileged_env=settings.get("accept-nvidia-visible-devices-envvar-when-unprivileged")
            is not False,
            accepts_mounts=settings.get("accept-nvidia-visible-devices-as-volume-mounts") is True,
        )
    return Toolkit()
