"""Programs written for the first release's classes still find, judge and repair containers."""

import asyncio
import time
from collections import Counter

import pytest
from reconciler.audit import audit
from reconciler.cgroup.goal import Step
from reconciler.engine import Engine
from reconciler.follow.waiting import Backlog
from reconciler.host import Host
from reconciler.keeper import Keeper
from reconciler.nvidia import procfs
from reconciler.nvidia.inventory import Inventory
from reconciler.prevent import Preventer
from reconciler.registry import Registry
from reconciler.tracked import Tracked
from reconciler.watch.scheduler import Scheduler
from reconciler.watch.turns import Turns

from reconciler import config, enquiries, expected, repair
from reconciler.commands.lookalikes import unhooked
from reconciler.output import logs, metrics, report
from reconciler.output.journal import Journal
from tests.workbench.files import UUIDS, with_companions

pytestmark = pytest.mark.kernel


def with_engine(bench, work):
    async def run():
        engine = Engine(config.load(str(bench.config)))
        try:
            await engine.refresh_sources()
            await work(engine)
        finally:
            await engine.close()

    asyncio.run(run())


def test_the_engine_step_by_step(bench):
    pod = bench.pod([UUIDS[1]])

    async def work(engine):
        goals = []
        engine.on_goal = goals.append
        [tracked] = engine.registry.scan()
        engine.adopt(tracked)
        await enquiries.ask_docker(engine, [])
        await enquiries.ask_nvml(engine)
        assert isinstance(tracked, Tracked)
        assert (goals, tracked.is_guarded, tracked.status) == ([tracked], True, None)
        assert engine.reconcile(tracked, write=False).has_work
        assert (tracked.status.state, pod.allowed()) == ("drifted", set())

        engine.hold_filter(tracked)
        turns = Turns(engine.host)
        turns.wait(tracked)
        turns.close()
        assert engine.is_current(tracked)
        outcome = engine.reconcile(tracked)
        assert (outcome.tried, pod.allowed()) == (True, with_companions(1))
        assert await Preventer(engine).protect([tracked]) == []
        assert (tracked.risk.at_risk, tracked.risk_is_stale) == (True, False)

        assert Journal().record(tracked, outcome)
        assert logs.about(tracked)["pod"] == "ml/trainer"
        assert [each.state for each in report.build(engine).containers] == ["repaired"]
        assert 'gpu_cgroup_containers{state="repaired"} 1' in metrics.textfile(engine)
        assert b"gpu_cgroup_gpus 4" in await metrics.DaemonMetrics(Counter(), lambda: (engine, 0)).render()
        assert (list(unhooked(tracked)), engine.host.trouble["checkpoint"]) == ([], "")

        engine.host.config = engine.host.config.model_copy(update={"exclude": ("ml/*",)})
        assert expected.files_matter(tracked, engine.host)
        engine.expect_all()
        assert tracked.ignored == "the config excludes ml/*"

    with_engine(bench, work)


def test_the_functions_without_an_engine(bench):
    container = bench.gpu_container(2)
    host = Host(config.load(str(bench.config)))
    host.inventory = procfs.read_inventory(str(bench.proc), Inventory())
    host.refresh_files()
    registry = Registry(host)
    [found] = registry.scan()
    registry.describe(found)
    device_filter = registry.open_filter(found)
    try:
        tracked = Tracked(found.site, time.monotonic(), found.description, asked={"docker"})
        expected.update(tracked, host)
        before = device_filter.read(tracked.goal)
        steps = [Step(step.summary, step.run) for step in before.plan()]
        after, failure = repair.carry_out(device_filter, tracked.goal, steps)
        assert repair.record(tracked, before, after, failure, write=True).tried
    finally:
        device_filter.close()
    assert (tracked.status.state, container.allowed()) == ("repaired", with_companions(2))


def test_the_audit(bench):
    container = bench.gpu_container(0)

    async def work(engine):
        await audit(engine, name_all=True)
        assert [tracked.status.state for tracked in engine.registry] == ["repaired"]

    with_engine(bench, work)
    assert container.allowed() == with_companions(0)


def test_the_scheduler(bench):
    container = bench.gpu_container(0)

    async def work(engine):
        repaired = Backlog()
        scheduler = Scheduler(
            engine, Counter(), lambda tracked, outcome: outcome.tried and repaired.add(tracked)
        )
        scheduler.start_scan()
        [tracked] = engine.registry.scan()
        scheduler.finish_scan()
        assert scheduler.look(tracked)
        repaired.clear()
        container.wipe()
        assert await repaired.rung(30)
        scheduler.close()

    with_engine(bench, work)
    assert container.allowed() == with_companions(0)


def test_the_keeper(bench):
    container = bench.gpu_container(0)

    async def run():
        keeper = Keeper(config.load(str(bench.config)), Counter(), lambda seconds: None)
        running = asyncio.create_task(keeper.run())
        await keeper.ready.wait()
        states = [tracked.status.state for tracked in keeper.engine.registry]
        running.cancel()
        await asyncio.wait([running])
        return states

    assert (asyncio.run(run()), container.allowed()) == (["repaired"], with_companions(0))
