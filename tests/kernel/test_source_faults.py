"""Each source hangs, fails and gives garbage, while a container that does not need it is wiped."""

import pytest

from tests.patches import timing
from tests.trouble import sources
from tests.trouble.checks import see_clean_exit, see_it_work
from tests.trouble.launch import launched
from tests.trouble.switch import FAIL, FAULTS, HANG
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel

SOURCES = [
    sources.Checkpoint,
    sources.Isolation,
    sources.Bundle,
    sources.Toolkit,
    sources.PodmanNames,
    sources.GpuInformation,
    sources.Majors,
    sources.ProcessStat,
    sources.DockerInspect,
    sources.DockerEvents,
    sources.Dbus,
    sources.Nvml,
    sources.RuncVersion,
]
# The end of a hang or of an I/O error raises no event, so these tests need the sweep.
IMPATIENT = {"sweep_interval": 0.2, "source_timeout": 0.5}
# It outlasts the test, so whatever waits for the source never happens.
PATIENT = {"sweep_interval": 0.2, "source_timeout": 3600}


@pytest.fixture
def source(request, v2):
    made = request.param(v2)
    yield made
    made.close()


def start(bench, source, settings):
    bench.configure(paths=source.paths, **settings)
    return bench.daemon(patch=source.patch + timing.quick_retries())


def known_pod(bench):
    return bench.healthy(0, make=bench.pod, ids=[UUIDS[0]])


@pytest.mark.parametrize("source", SOURCES, indirect=True)
def test_each_fault_shows_spares_the_neighbour_and_passes(v2, source):
    neighbour = known_pod(v2)
    # NVML is asked in a new Python process, which a busy machine is slow to start.
    daemon = start(v2, source, IMPATIENT | ({"source_timeout": 2} if source.name == "nvml" else {}))
    for fault in source.faults:
        print(f"--- {fault}")
        source.begin(fault)
        source.switch.wait_until_reached()
        see_it_work(daemon, neighbour)
        source.see_trouble(daemon)
        see_it_work(daemon, neighbour)
        source.end()
        source.see_recovery(daemon)

    source.begin(FAIL)
    source.switch.wait_until_reached()
    see_clean_exit(daemon)


@pytest.mark.parametrize("source", [each for each in SOURCES if HANG in each.faults], indirect=True)
def test_neither_a_repair_nor_sigterm_waits_for_a_hung_source(v2, source):
    neighbour = known_pod(v2)
    daemon = start(v2, source, PATIENT)
    source.begin(HANG)
    source.switch.wait_until_reached()
    see_it_work(daemon, neighbour)
    see_clean_exit(daemon)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        *((each, HANG) for each in (sources.GpuInformation, sources.Checkpoint, sources.Bundle)),
        *((sources.MigMinors, fault) for fault in FAULTS),
    ],
    indirect=["source"],
)
def test_a_daemon_that_starts_during_a_fault_repairs_the_others(v2, source, fault):
    neighbour = v2.gpu_container(0)
    source.begin(fault)
    daemon = start(v2, source, IMPATIENT)
    source.switch.wait_until_reached()
    neighbour.wait_for(with_companions(0))
    source.see_trouble(daemon)
    see_it_work(daemon, neighbour)
    source.end()
    source.see_recovery(daemon)


@pytest.mark.parametrize("source", [sources.MigMinors, sources.Checkpoint], indirect=True)
def test_sigterm_ends_a_daemon_whose_first_pass_hangs(v2, source):
    source.begin(HANG)
    with launched(v2, patch=source.patch, **PATIENT) as daemon:
        source.switch.wait_until_reached()
        see_clean_exit(daemon)


def test_a_clean_stop_is_no_failure_however_long_python_takes_to_unload(v2):
    assert v2.daemon(patch=timing.slow_to_unload()).stop() == 0
