import pytest

from tests.rig.fixtures import *  # noqa: F403
from tests.support.needs import on
from tests.workbench.bench import Bench

from .sites import RigSite, WorkbenchSite

PLACES = [(place, version) for place in ("workbench", "rig") for version in (1, 2)]


@pytest.fixture(params=[on(version, (place, version), id=f"{place}-v{version}") for place, version in PLACES])
def site(request):
    place, version = request.param
    if place == "rig":
        yield RigSite(request.getfixturevalue("rig_rc93" if version == 1 else "rig"))
    else:
        with Bench(version) as bench:
            yield WorkbenchSite(bench)
