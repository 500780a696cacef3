"""The README's shortest way to try the product."""

import sys

import uv

import reconciler

from .support import run


def test_uvx_runs_in_a_clone(source, wheelhouse, tmp_path, monkeypatch):
    for name, value in {"CACHE_DIR": tmp_path / "cache", "TOOL_DIR": tmp_path / "tools"}.items():
        monkeypatch.setenv(f"UV_{name}", str(value))
    uvx = (f"{uv.find_uv_bin()}x", "--offline", f"--find-links={wheelhouse}", f"--python={sys.executable}")
    assert run(*uvx, ".", "--version", cwd=source) == f"gpu-cgroup-reconciler {reconciler.__version__}\n"
