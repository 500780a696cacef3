"""`ctr run`, which takes any name for an id and any cgroup."""

from tests.e2e.steps import replay_systemd, see_daemon_repair, start_daemon
from tests.rig import GPUS, MODESET, devices_of
from tests.stacks.checks import check_loss_and_repair, reload_from


def given_by_ctr(gpu):
    """`--gpus` asks for every driver capability, the display's too."""
    return devices_of(gpu) | {MODESET}


def run(rig, name, gpu=None, *, namespace="default", scope=None):
    options = ["--gpus", str(gpu.index)] if gpu else []
    if rig.version == 2:
        options += ["--runc-systemd-cgroup", f"--cgroup=system.slice:ctr:{scope or name}"]
    return rig.containerd.run(*options, id=name, namespace=namespace)


def test_a_container_with_a_name_for_an_id_is_repaired(rig):
    given = {run(rig, "trainer", GPUS[0]): given_by_ctr(GPUS[0]), run(rig, "web"): set()}
    check_loss_and_repair(rig, given, reload_from(rig, "upgrade"), "daemon-reload")


def test_the_daemon_finds_it_at_once_and_a_reused_name_inherits_nothing(rig_v1):
    rig = rig_v1
    daemon = start_daemon(rig)
    for gpu in GPUS[:2]:
        container = run(rig, "a-name-longer-than-a-short-id", gpu)
        assert container.cgroup == f"/default/{container.name}"
        container.wait_until(
            lambda c=container: rig.reconciler.status().state(c) == "ok", "the daemon to list it"
        )
        assert rig.reconciler.status().of(container)["name"] == container.name
        see_daemon_repair(rig, daemon, container, given_by_ctr(gpu))
        container.remove()
    plain = run(rig, "a-name-longer-than-a-short-id")
    replay_systemd(rig, plain)
    assert (rig.reconciler.once().containers, plain.allowed()) == ([], set())


def test_one_name_in_two_namespaces_is_two_containers(rig):
    first = run(rig, "job", GPUS[0], namespace="a", scope="first")
    second = run(rig, "job", GPUS[1], namespace="b", scope="second")
    rig.systemctl("daemon-reload")
    start_daemon(rig)
    first.wait_for_access(given_by_ctr(GPUS[0]))
    second.wait_for_access(given_by_ctr(GPUS[1]))
    refusal = rig.reconciler("explain", "job").stderr
    assert first.cgroup in refusal and "Give the cgroup path" in refusal
    assert rig.reconciler("explain", first.cgroup).returncode == 0
    samples = [line.rpartition(" ")[0] for line in rig.reconciler.scrape().splitlines() if line[0] != "#"]
    assert len(samples) == len(set(samples))


def test_two_that_share_a_cgroup_get_nothing(rig_v1):
    rig = rig_v1
    plain = rig.containerd.run("--cgroup=/shared", id="web")
    holder = rig.containerd.run("--cgroup=/shared", "--gpus", "0", id="trainer")
    replay_systemd(rig, holder)
    report = rig.reconciler.once()
    assert (report.state(holder), plain.allowed()) == ("failed", set())
    assert "shared-cgroup" in report.codes(holder)
