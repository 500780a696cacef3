"""The real daemon against random wipes, policy changes, starts, exits and kills."""

import contextlib
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.patches import kernels
from tests.support.needs import on
from tests.support.waiting import wait_until
from tests.workbench import files, shapes, size
from tests.workbench.bench import Bench
from tests.workbench.cgroup import NVIDIA

pytestmark = pytest.mark.kernel

OPTIONAL = ("1:3", "1:5", "10:229", "195:254", "195:3")
EVERY = sorted({*NVIDIA, *OPTIONAL})
policies = st.frozensets(st.sampled_from(OPTIONAL))
choices = st.integers(0, 5)

# The version, how the owner applies a policy, the programs that others have attached, and the kernel.
WORLDS = {
    "v1": (1, "systemd", 0, ()),
    "systemd": (2, "systemd", 0, ()),
    "systemd-249": (2, "nameless", 0, ()),
    "stacking-runtime": (2, "stacking", 0, ()),
    "no-replace": (2, "nameless", 0, kernels.without_replace()),
    "near-64": (2, "systemd", 62, ()),
}


def machine_for(version, owner, crowd, patch):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.stack = contextlib.ExitStack()
            self.bench = self.stack.enter_context(Bench(version))
            self.daemon = self.bench.daemon(patch=patch)
            self.running = []

        @initialize(minor=st.integers(0, 2), policy=policies)
        def first(self, minor, policy):
            self.start(minor, policy)

        @precondition(lambda self: len(self.running) < 3)
        @rule(minor=st.integers(0, 2), policy=policies)
        def start(self, minor, policy):
            container = self.bench.gpu_container(minor, wipe=False)
            container.expected, container.history = files.with_companions(minor), set()
            for _ in range(crowd):
                container.attach(shapes.ALLOW_ALL)
            self.running.append(container)
            self.apply(container, policy)

        @precondition(lambda self: len(self.running) > 1)
        @rule(choice=choices)
        def exit(self, choice):
            self.running.pop(choice % len(self.running)).remove()

        @rule(choice=choices, times=st.integers(1, 3))
        def wipe(self, choice, times):
            container = self.running[choice % len(self.running)]
            for _ in range(times):
                self.apply(container, container.latest, reloading=True)

        @rule(choice=choices, policy=policies)
        def change_policy(self, choice, policy):
            self.apply(self.running[choice % len(self.running)], policy)

        @rule(choice=choices, policy=policies)
        def kill_the_daemon(self, choice, policy):
            self.wipe(choice, 1)
            self.daemon.kill()
            self.change_policy(choice, policy)
            self.daemon = self.bench.daemon(patch=patch)

        def apply(self, container, policy, reloading=False):
            listed = shapes.allow(*sorted(policy))
            try:
                if owner == "stacking":
                    container.attach(shapes.runc(listed))
                elif owner == "nameless":
                    container.wipe(listed, name="", detach_first=reloading)
                else:
                    container.wipe(listed)
            except OSError as error:
                assert crowd, error  # a full cgroup refuses the owner, whose last policy then stands
                return
            container.latest = policy
            container.history.add(policy)
            # A runtime that never detaches cannot widen, with us or without.
            container.policy = frozenset.intersection(*container.history) if owner == "stacking" else policy
            assert container.allowed(EVERY) <= container.policy | container.expected

        @rule()
        def settle(self):
            for container in self.running:
                wanted = container.policy | container.expected
                wait_until(
                    lambda c=container, w=wanted: c.allowed(EVERY) == w, lambda w=wanted: f"{sorted(w)}"
                )
                if version == 2:
                    most = crowd + (len(container.history) if owner == "stacking" else 1)
                    wait_until(lambda c=container, m=most: len(c.programs()) <= m, f"at most {most} programs")

        def teardown(self):
            with self.stack:
                self.settle()

    return Machine


@pytest.mark.parametrize("world", [on(version, name, id=name) for name, (version, *_) in WORLDS.items()])
def test_the_owners_latest_policy_and_the_expected_devices_hold(world):
    descriptors = len(os.listdir("/proc/self/fd"))
    options = settings(
        max_examples=size(2, 25),
        stateful_step_count=size(15, 30),
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine_for(*WORLDS[world]), settings=options)
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
