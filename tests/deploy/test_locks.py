"""The lock files, and the checks that keep the wrong file out of a package."""

import hashlib
import http.server
import json
import re
import subprocess
import threading
import tomllib
from functools import partial

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from builder import conda, elf
from builder.project import ARCHES, CHECKOUT, LOCKS, BuildError, native

from .support import need, run

PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
PRODUCT = PYPROJECT["project"]["dependencies"]
BACKEND = PYPROJECT["build-system"]["requires"]
DEVELOPMENT = PYPROJECT["project"]["optional-dependencies"]["dev"]


def pins(lock):
    return dict(re.findall(r"^(\S+)==(\S+)", (LOCKS / lock).read_text(), re.MULTILINE))


@pytest.mark.parametrize(
    ("lock", "requirements"),
    [("bundle.txt", PRODUCT), ("tools.txt", BACKEND), ("dev.txt", PRODUCT + BACKEND + DEVELOPMENT)],
)
def test_a_lock_is_in_step_with_pyproject(lock, requirements):
    for requirement in map(Requirement, requirements):
        version = pins(lock).get(canonicalize_name(requirement.name))
        assert version, f"{lock} lacks {requirement.name}: run packaging/lock"
        assert version in requirement.specifier, f"{lock} has {version} for {requirement}: run packaging/lock"


def test_the_tests_run_on_the_releases_that_are_shipped():
    assert pins("bundle.txt").items() <= pins("dev.txt").items()


def test_every_entry_has_a_hash_and_no_address():
    for lock in LOCKS.glob("*.txt"):
        for line in lock.read_text().splitlines()[1:]:
            assert re.fullmatch(r"[a-z0-9-]+==[\w.]+( --hash=sha256:[0-9a-f]{64})+", line)
    for group in json.loads(conda.LOCK.read_text()).values():
        for packages in group.values():
            for path, sha256 in packages.items():
                assert re.fullmatch(r"(noarch|linux-64|linux-aarch64)/[^/]+", path)
                assert re.fullmatch(r"[0-9a-f]{64}", sha256)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder that a mirror of conda-forge serves on loopback."""
    (tmp_path / "conda-forge/noarch").mkdir(parents=True)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(conda, "DOWNLOADS", tmp_path / "downloads")
        yield tmp_path / "conda-forge"
        server.shutdown()


def test_a_download_is_used_only_with_the_locked_hash(mirror):
    path, sha256 = "noarch/a-1-0.conda", hashlib.sha256(b"locked").hexdigest()
    with pytest.raises(BuildError, match="cannot download"):
        conda.download(path, sha256)

    (mirror / path).write_bytes(b"another")
    with pytest.raises(BuildError, match=f"conda.json says {sha256}"):
        conda.download(path, sha256)
    assert not (conda.DOWNLOADS / path).exists()

    (mirror / path).write_bytes(b"locked")
    conda.download(path, sha256).write_bytes(b"damaged")
    assert conda.download(path, sha256).read_bytes() == b"locked"


def test_the_floor_check_names_each_fault(tmp_path):
    need("gcc", "gcc")
    folder = tmp_path / "bundle"
    (folder / "lib").mkdir(parents=True)
    # getrandom() came with glibc 2.25.
    source = "#include <sys/random.h>\nlong f(void *p) { return getrandom(p, 1, 0); }"
    compile = partial(run, "gcc", "-shared", "-fPIC", "-xc", "-", input=source)
    compile("-o", folder / "lib/libone.so")
    elf.check(folder, native(), "2.25")

    compile("-o", tmp_path / "libabsent.so")
    links = (f"-L{tmp_path}", "-Wl,--no-as-needed", "-labsent", "-Wl,-rpath=/home/builder:$ORIGIN/../..")
    compile("-o", folder / "lib/libtwo.so", *links)
    (other,) = set(ARCHES.values()) - {native()}
    with pytest.raises(BuildError) as raised:
        elf.check(folder, other, "2.17")
    for fault in (
        "libone.so needs GLIBC_2.25",
        f"libone.so is for {native().machine}",
        "libtwo.so needs libabsent.so",
        "outside the bundle, in '/home/builder'",
        "outside the bundle, in '$ORIGIN/../..'",
    ):
        assert fault in str(raised.value)


def test_a_release_that_no_package_can_carry_is_refused():
    done = subprocess.run([CHECKOUT / "packaging/build", "--release=1-2"], capture_output=True, text=True)
    assert (done.returncode, "--release may hold only" in done.stderr) == (2, True)
