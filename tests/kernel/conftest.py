import subprocess
from pathlib import Path

import pytest

from tests.support.needs import on
from tests.workbench.bench import Bench


@pytest.fixture(params=[on(1), on(2)])
def bench(request):
    with Bench(request.param) as made:
        yield made


@pytest.fixture
def v1():
    with Bench(1) as made:
        yield made


@pytest.fixture
def v2():
    with Bench(2) as made:
        yield made


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    """The stand-in library, which the real pynvml loads."""
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).parent.parent / "workbench/nvml.c"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True
    )
    return library
