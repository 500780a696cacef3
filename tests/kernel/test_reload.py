"""A reload applies whole or not at all, and never keeps the daemon from repairing or from stopping."""

import signal
import socket
import time

import pytest

from tests.support.waiting import PATIENCE, wait_until
from tests.trouble.checks import see_clean_exit, see_it_work, see_repair
from tests.trouble.launch import free_port
from tests.trouble.switch import FAULTS, HANG, Switch
from tests.workbench import size
from tests.workbench.files import with_companions

pytestmark = pytest.mark.kernel

APPLIED, REFUSED = (f'config_reloads_total{{result="{result}"}}' for result in ("applied", "refused"))


def hang_up(daemon):
    daemon.process.send_signal(signal.SIGHUP)


def see_refusal(daemon, container, count, port):
    """Each refused config asks for a dry run, and for another port."""
    daemon.wait_for(REFUSED, count)
    see_it_work(daemon, container)
    assert (daemon.metric(APPLIED), daemon.metric("dry_run"), daemon.port) == (0, 0, port)


def test_a_config_that_hangs_fails_or_is_garbage_is_refused(v2):
    container, switch = v2.gpu_container(0), Switch(v2.root)
    v2.configure(source_timeout=0.5)
    daemon = v2.daemon(patch=switch.patch)
    port = daemon.port
    v2.configure(dry_run=True, listen=f"127.0.0.1:{free_port()}")
    for count, fault in enumerate(FAULTS, 1):
        switch.on(fault, v2.config)
        hang_up(daemon)
        switch.wait_until_reached()
        see_it_work(daemon, container)
        see_refusal(daemon, container, count, port)
        # A read that hung returns now, too late to be applied.
        switch.off()
        see_refusal(daemon, container, count, port)
    v2.configure(dry_run=True)
    daemon.reload()
    daemon.wait_for("dry_run", 1)


@pytest.mark.parametrize("mistake", ["invalid value", "wrong cgroup path", "port taken"])
def test_one_mistake_refuses_the_whole_config(v2, mistake):
    container = v2.gpu_container(0)
    daemon = v2.daemon()
    port, other_port = daemon.port, free_port()
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        wrong = {
            "invalid value": {"grant": "everything"},
            "wrong cgroup path": {"paths": {"cgroup": v2.root / "nowhere"}},
            "port taken": {"listen": f"127.0.0.1:{squatter.getsockname()[1]}"},
        }
        v2.configure(**{"dry_run": True, "listen": f"127.0.0.1:{other_port}"} | wrong[mistake])
        hang_up(daemon)
        see_refusal(daemon, container, 1, port)
    with socket.socket() as client:
        assert client.connect_ex(("127.0.0.1", other_port)), "the refused config's port was left open"

    v2.configure(dry_run=True, listen=f"127.0.0.1:{other_port}")
    daemon.reload()
    wait_until(lambda: daemon.port == other_port, "the new port")
    assert daemon.metric("dry_run") == 1


def stuck_in_a_reload(bench):
    switch = Switch(bench.root)
    bench.configure(source_timeout=3600)
    daemon = bench.daemon(patch=switch.patch)
    switch.on(HANG, bench.config)
    hang_up(daemon)
    switch.wait_until_reached()
    return daemon, switch


def test_neither_a_repair_nor_sigterm_waits_for_a_hung_config(v2):
    container = v2.gpu_container(0)
    daemon, _ = stuck_in_a_reload(v2)
    see_it_work(daemon, container)
    see_clean_exit(daemon)


def test_sighups_during_a_reload_are_folded_into_one_more(v2):
    daemon, switch = stuck_in_a_reload(v2)
    for _ in range(5):
        hang_up(daemon)
        # An answer shows that the signal was delivered, so that the kernel does not do the folding.
        assert daemon.get("/healthz") == "ok\n"
    switch.off()
    daemon.wait_for(APPLIED, 2)

    # Any reload that was still queued would be counted before this one.
    v2.configure(grant="everything")
    hang_up(daemon)
    daemon.wait_for(REFUSED, 1)
    assert (daemon.metric(APPLIED), daemon.metric(REFUSED)) == (2, 1)


def test_a_storm_of_reloads_leaves_one_loop_with_the_last_config(v2):
    container = v2.gpu_container(0)
    daemon = v2.daemon()
    for step in range(size(40, 400)):
        v2.configure(source_timeout=5 + step)
        hang_up(daemon)
        time.sleep(step % 8 * 0.003)
    v2.configure(dry_run=True)
    hang_up(daemon)
    daemon.wait_for("dry_run", 1)

    container.wipe()
    daemon.wait_for('containers{state="drifted"}', 1)
    # A loop that was left over would have heard of the wipe before it heard of this container.
    v2.gpu_container(1)
    daemon.wait_for('containers{state="drifted"}', 2)
    assert container.allowed() == set()
    see_clean_exit(daemon)


@pytest.mark.parametrize("milliseconds", size((0, 3), range(40)))
def test_sigterm_just_after_a_sighup_ends_the_daemon(v2, milliseconds):
    v2.gpu_container(0)
    daemon = v2.daemon()
    v2.configure(source_timeout=9)
    hang_up(daemon)
    time.sleep(milliseconds / 1000)
    daemon.process.terminate()
    assert daemon.process.wait(PATIENCE) == 0


def test_thousands_of_excludes_apply_to_hundreds_of_containers(v2):
    neighbour, excluded = v2.gpu_container(0), v2.gpu_container(1)
    crowd = [v2.sleeper(devices={"/dev/nvidia2": "195:2"}) for _ in range(248)]
    daemon = v2.daemon()
    excluded.wait_for(with_companions(1))
    patterns = [f"{each.id[:20]}*" for each in (excluded, *crowd[:99])]
    v2.configure(exclude=[f"team-{number}/*-job-?" for number in range(4096 - len(patterns))] + patterns)
    hang_up(daemon)
    see_repair(neighbour, 0)
    daemon.wait_for('containers{state="ignored"}', 100)

    excluded.wipe()
    see_it_work(daemon, neighbour)
    assert excluded.allowed() == set()
