"""The command line, as far as it needs no root."""

import os
import subprocess
import sys

import pytest

from reconciler import __version__
from reconciler.cli import cli
from tests import patches
from tests.patches import faults, kernels
from tests.support.crashes import uncrashed


def run(*arguments, patch=(), crash=None, **env):
    command = [*patches.launcher(sys.executable, patch), *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"RECONCILER_TRACEBACK": ""} | env
    )
    uncrashed(result, crash)
    return result.returncode, result.stdout + result.stderr


def test_version():
    assert run("--version") == (0, f"gpu-cgroup-reconciler {__version__}\n")


@pytest.mark.parametrize("name", cli.commands)
def test_every_command_has_examples_and_takes_a_config(name):
    status, text = run(name, "--help", COLUMNS="80")
    assert (status, "Examples:" in text, "--config FILE" in text) == (0, True, True)
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    "arguments", [["run"], ["once", "--dry-run"], ["selftest"], ["doctor"], ["explain", "x"]]
)
def test_without_root_it_says_what_is_needed(arguments):
    status, text = run(*arguments, "--config", "/dev/null", patch=kernels.not_root())
    assert (status, "needs root" in text, "sudo" in text) == (2, True, True)


@pytest.mark.parametrize("command", ["run", "once", "check-config"])
def test_a_bad_config_exits_2_and_names_the_key(command, tmp_path):
    (tmp_path / "bad.toml").write_text("prevnt = true\n")
    status, text = run(command, "--config", tmp_path / "bad.toml")
    assert (status, "line 1: prevnt: unknown key" in text) == (2, True)


@pytest.mark.parametrize(
    "arguments", [[], ["mend"], ["once", "--output", "xml"], ["once", "--config", "/no/such"]]
)
def test_bad_usage_exits_2(arguments):
    assert run(*arguments)[0] == 2


def test_a_crash_is_never_1():
    status, text = run("check-config", patch=faults.bug_in("reconciler.config.load"), crash="a bug")
    assert (status, "unexpected ZeroDivisionError" in text) == (2, True)


def test_check_config_shows_what_is_set(tmp_path):
    (tmp_path / "good.toml").write_text("prevent = false\n")
    status, text = run("check-config", "--config", tmp_path / "good.toml", patch=kernels.not_root())
    assert (status, "is valid" in text, '"prevent": false' in text) == (0, True, True)


def test_completion():
    for shell in ("bash", "zsh", "fish"):
        status, script = run("completion", shell)
        assert (status, f"_RECONCILER_COMPLETE={shell}_complete" in script) == (0, True)
    words = {
        "_RECONCILER_COMPLETE": "bash_complete",
        "COMP_WORDS": "reconciler once --output p",
        "COMP_CWORD": "3",
    }
    assert run(**words) == (0, "plain,prometheus\n")
