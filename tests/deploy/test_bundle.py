"""The bundle, as the tarball has it: it is complete, and takes nothing from the node but glibc."""

import ast
import json
import os
import re
import ssl
import subprocess
from pathlib import Path

import pytest

import reconciler
from builder import conda, elf
from builder.project import CHECKOUT, GLIBC, HOME, NAME, PYTHON, native
from tests.support import packages

from .support import need, run


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any where")
    run("tar", "-C", folder, "-xf", packages.artifact("tar", native().name))
    return folder / NAME


@pytest.fixture(scope="module")
def oldest_python(bundle, tmp_path_factory):
    """The bundle's Python, loaded by the oldest glibc."""
    (sysroot,) = conda.unpack("oldest-glibc", native(), tmp_path_factory.mktemp("glibc"), "/")
    (libraries,) = sysroot.folder.glob("*/sysroot/lib64")
    loader = libraries / Path(native().loader).name
    # Run as a command, that loader mishandles a position-independent program, so it takes the host's place.
    script = f'mount --bind "$1" {native().loader}; export LD_LIBRARY_PATH=$2; shift 2; exec "$@"'
    return (
        "unshare",
        "--mount",
        "sh",
        "-ec",
        script,
        "sh",
        loader,
        libraries,
        bundle / "python/bin/python3",
        "-B",
    )


def import_everything():
    """A program with each import statement of the product, wherever it stands, and each module of it."""
    statements = set()
    for file in (CHECKOUT / "reconciler").rglob("[!_]*.py"):
        statements.add("import " + ".".join(file.relative_to(CHECKOUT).with_suffix("").parts))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                statements.add(ast.unparse(node))
    return "\n".join(sorted(statements)) + "\n"


def started(bundle, program, **variables):
    """Runs a program in the state in which the launcher starts the product."""
    start = (
        "import runpy, sys, reconciler.cli\n"
        "reconciler.cli.main = lambda: exec(sys.argv[2], {})\n"
        "runpy.run_path(sys.argv[1])"
    )
    command = [bundle / "python/bin/python3", "-IBc", start, bundle / "python/bin/start", program]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.kernel
def test_everything_imports_on_the_oldest_glibc(oldest_python):
    uses = (
        "import os, sqlite3, ssl, zoneinfo, yaml\n"
        "ssl.create_default_context(), zoneinfo.available_timezones(), 'ü.example'.encode('idna')\n"
        "sqlite3.connect(':memory:').execute('select json(1)'), yaml.CSafeLoader\n"
        "print(os.confstr('CS_GNU_LIBC_VERSION'))"
    )
    assert run(*oldest_python, "-c", import_everything() + uses) == f"glibc {GLIBC}\n"


@pytest.mark.kernel
def test_the_self_test_passes_on_the_oldest_glibc(oldest_python):
    assert "The self-test passed" in run(*oldest_python, "-m", "reconciler", "selftest", "--config=/dev/null")


def test_binutils_agrees_on_the_floor(bundle):
    need("readelf", "binutils")
    symbols = run("readelf", "--version-info", "--wide", *elf.find(bundle))
    minors = {int(minor) for minor in re.findall(r"Name: GLIBC_2\.(\d+)", symbols)}
    assert f"2.{max(minors)}" == GLIBC


def test_nothing_is_compiled_at_the_start(bundle):
    for file in bundle.rglob("*.py"):
        os.utime(file)
    command = [bundle / "python/bin/python3", "-Bvc", import_everything()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    sources = re.findall(r"^# code object from '?(.*?)'?$", log, re.MULTILINE)
    assert len(sources) > 400
    assert [source for source in sources if not source.endswith(".pyc")] == []


@pytest.fixture
def foreign(tmp_path):
    """Variables that lead to another Python's modules, each of which ends the process."""
    user_site = tmp_path / f".local/lib/python{PYTHON}/site-packages"
    user_site.mkdir(parents=True)
    for folder in (tmp_path, user_site):
        for name in ("click", "json", "pickle", "pynvml", "sitecustomize", "usercustomize"):
            (folder / f"{name}.py").write_text("import os; os._exit(9)")
    names = ("HOME", "PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "PYTHONPLATLIBDIR")
    return dict.fromkeys(names, str(tmp_path))


def test_the_command_runs_through_a_link_and_ignores_other_pythons(bundle, foreign, tmp_path):
    (tmp_path / "link").symlink_to(bundle / "bin/reconciler")
    said = subprocess.check_output(["./link", "--version"], cwd=tmp_path, env=foreign, text=True)
    assert said == f"{NAME} {reconciler.__version__}\n"


def test_the_interpreter_needs_no_flag_to_ignore_them(bundle, foreign, tmp_path):
    command = [bundle / "python/bin/python3", "-Bc", "import json, sys; print(json.dumps(sys.path))"]
    del foreign["PYTHONPLATLIBDIR"]
    path = json.loads(subprocess.check_output(command, cwd=tmp_path, env=foreign))
    assert all(Path(entry).is_relative_to(bundle) for entry in path)


def test_the_daemons_children_ignore_them_too(bundle, foreign):
    program = (
        "import asyncio, sys\n"
        "from functools import partial\n"
        "from reconciler.base import children, errors\n"
        "from reconciler.config import Config\n"
        "from reconciler.kubernetes.delivery import deliver\n"
        "from reconciler.sources import nvml\n"
        "seen = partial(eval, '(s := __import__(\"sys\")).path, s.pycache_prefix', {})\n"
        "assert asyncio.run(children.run_calls({0: seen}, 30)) == {0: (sys.path, None)}\n"
        "assert 'this is not a pod' in asyncio.run(deliver(Config(), [])).problem\n"
        "try: asyncio.run(nvml.query('/absent.so', 30))\n"
        "except errors.UnreadableError as error: print(error)"
    )
    assert "NVML: /absent.so: cannot open shared object file" in started(bundle, program, **foreign)


def test_tls_trusts_what_the_node_trusts(bundle):
    store = Path("/etc/ssl/certs/ca-certificates.crt")
    if not store.exists():
        pytest.skip(f"needs {store}")
    program = "import httpx2; print(len(httpx2.create_ssl_context().get_ca_certs()))"
    trusted = ssl.create_default_context(cafile=store).get_ca_certs()
    assert int(started(bundle, program)) == len(trusted) > 0


def test_no_folder_of_a_build_machine_is_searched(bundle):
    program = "import ssl, zoneinfo; print(*ssl.get_default_verify_paths()[3::2], *zoneinfo.TZPATH)"
    places = [f"{HOME}/python/ssl/cert.pem", f"{HOME}/python/ssl/certs", "/usr/share/zoneinfo"]
    assert started(bundle, program).split() == places
    for file in (path for path in bundle.glob("python/**/*") if path.is_file()):
        content = file.read_bytes()
        assert b"_placehold_" not in content, file
        assert f"{CHECKOUT}/".encode() not in content, file
