"""The NVIDIA Container Toolkit's config, and whether it is the one that a container started under."""

import os
from contextlib import suppress
from pathlib import PurePath

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, parse_toml, read_edited
from reconciler.config import Paths
from reconciler.core.container import Spec, Toolkit
from reconciler.sources.bundle import CLI

# The GPU Operator keeps a config beside its own copy of the hook.
_BESIDE_HOOK = ".config/nvidia-container-runtime/config.toml"


def read_toolkit(paths: Paths, hook: str = "") -> Toolkit:
    return _read(_places(paths, hook))


def toolkit_of(paths: Paths, spec: Spec, written_at: float) -> Toolkit:
    """The settings of a container's hook. `written_at` is the time of a file that precedes the hook's run.

    A time worked out from the clock would not do, because the clock may have been set since.
    """
    if CLI in spec.hook_options:
        return Toolkit(no_cgroups="--no-cgroups" in spec.hook_options)
    named = [option.partition("=")[2] for option in spec.hook_options if "-config=/" in option]
    places = [*map(paths.on_host, named), *_places(paths, spec.hook)]
    changed = max(_changed_at(places), _removed_at(paths, spec.hook)) > written_at
    try:
        return _read(places)._replace(changed=changed)
    except UnreadableError as error:
        return Toolkit(changed=changed, error=str(error))


def _places(paths: Paths, hook: str) -> list[str]:
    beside = [paths.on_host(f"{os.path.dirname(hook)}/{_BESIDE_HOOK}")] if hook else []
    return [*beside, paths.toolkit_config]


def _changed_at(places: list[str]) -> float:
    """When the config last changed, by ctime, which neither `cp -p` nor a rename can set back.

    The directory's ctime counts if the file is missing, or if the directory itself was moved there, which
    leaves its mtime behind.
    """
    latest = 0.0
    for path in places:
        with suppress(OSError, ValueError):
            folder = os.stat(os.path.dirname(path))
            if folder.st_ctime > folder.st_mtime or not os.path.exists(path):
                latest = max(latest, folder.st_ctime)
            return max(latest, os.stat(path).st_ctime, os.lstat(path).st_ctime)
    return latest


def _removed_at(paths: Paths, hook: str) -> float:
    """When the hook was removed at the latest, or 0. Removing the toolkit takes its config too."""
    for folder in () if os.path.lexists(paths.on_host(hook)) else PurePath(hook).parents[:-1]:
        with suppress(OSError, ValueError):
            return os.stat(paths.on_host(str(folder))).st_ctime
    return 0.0


def _read(places: list[str]) -> Toolkit:
    for path in places:
        try:
            settings = parse_toml(read_edited(path, MIB))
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
