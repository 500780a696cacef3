"""Installations by pip and uv work outside the checkout."""

import sys

import pytest
import uv

import reconciler
from tests.rig import GPUS, devices_of, wait_until
from tests.support import size

from .support import UNIT, need, run, unit_property

# Commands import their libraries late, so an undeclared one would otherwise show only on a GPU node.
IMPORT_ALL = """
import importlib, pkgutil, reconciler
for module in pkgutil.walk_packages(reconciler.__path__, "reconciler."):
    if module.name != "reconciler.__main__":
        importlib.import_module(module.name)
print(reconciler.__file__)
"""


def built_wheel(source, folder):
    """By way of the sdist, so that a file missing from either shows."""
    run(uv.find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(source, folder):
    need("git", "git")
    git = ("git", f"--git-dir={folder}", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run(*git, "init", "--bare")
    run(*git, f"--work-tree={source}", "add", ".", cwd=source)
    run(*git, f"--work-tree={source}", "commit", "--no-gpg-sign", "--message=Test")
    return f"git+file://{folder}"


@pytest.mark.parametrize("make", [built_wheel, *size([], [git_url])])
def test_pip_installs_a_command_that_runs(make, source, wheelhouse, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile")
    run(*pip, "--no-index", f"--find-links={wheelhouse}", make(source, tmp_path / "made"))

    def command(*arguments):
        return run(venv / "bin/reconciler", *arguments, cwd=tmp_path)

    assert reconciler.__version__ in command("--version")
    command("install-unit", "--directory", tmp_path)
    for line in (f"ExecStart={venv}/bin/reconciler run", f"ExecReload={venv}/bin/reconciler check-config"):
        assert line in (tmp_path / UNIT).read_text().splitlines()

    (tmp_path / "config.toml").write_text("dry_run = true\n")
    command("check-config", "--config=config.toml")
    assert run(venv / "bin/python", "-I", "-c", IMPORT_ALL, cwd=tmp_path).startswith(str(venv))


@pytest.mark.kernel
def test_the_uv_route_ends_with_a_service_that_repairs(boot, source, wheelhouse):
    share = {source: "/clone", wheelhouse: "/wheels", uv.find_uv_bin().rpartition("/")[0]: "/uv"}
    rig = boot(product=False, share=share)
    container = rig.docker.run("--gpus", f"device={GPUS[0].uuid}")
    rig.sh(
        "cd /clone; export PATH=$PATH:/uv UV_OFFLINE=1 UV_FIND_LINKS=/wheels\n"
        "env UV_TOOL_DIR=/opt/uv/tools UV_PYTHON_INSTALL_DIR=/opt/uv/python UV_TOOL_BIN_DIR=/usr/local/bin"
        " uv tool install --compile-bytecode .\n"
        "reconciler install-unit"
    )
    rig.run("umount", *share.values())
    # Without the `reconciler once` of the instructions, so that the service has something to repair.
    rig.systemctl("daemon-reload")
    assert container.allowed() == set()
    rig.systemctl("enable", "--now", UNIT)
    assert unit_property(rig, "ActiveState") == "active"
    wait_until(lambda: container.allowed() == devices_of(GPUS[0]), "the repair")
