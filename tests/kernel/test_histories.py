"""Random lives of one container. It can open just what it was given, less what was taken, or it is reported.

A wipe erases what others did to the filter. So an addition or a decision binds only once the reconciler has
had a look at it, and until then either outcome is right.

HISTORY=N replays the history with that seed.
"""

import os
import random
from collections import Counter

import pytest

from reconciler.triggers.pacing import RepairPacer
from tests.support.waiting import wait_until
from tests.workbench import files, shapes, size
from tests.workbench.bench import Bench
from tests.workbench.cgroup import BASE, EVERY
from tests.workbench.files import INSTANCES, UUIDS, with_companions
from tests.workbench.threaded import ThreadedDaemon

pytestmark = pytest.mark.kernel

GPUS = {f"195:{minor}" for minor in range(4)}
INSTANCE_CAPS = {f"511:{minor}" for minor in INSTANCES}
WAYS = ("variable", "all", "mig", "monitor", "swarm", "device", "both", "cdi", "plain runc", "user namespace")
TOOLKITS = ({}, {}, {}, {"hardened": True}, {"no_cgroups": True})
STEPS = (
    "wipe",
    "wipe",
    "erase",
    "toolkit",
    "checkpoint",
    "exclude",
    "start",
    "start",
    "observe",
    "stop",
    "once",
)
STEPS += (
    "checkpoint",
    "close",
    "close",
    "close",
    "release",
    "undo",
    "undo",
    "add",
    "add",
    "remove",
    "narrow",
)


class History:
    def __init__(self, bench, draw):
        self.bench, self.draw = bench, draw
        self.daemon, self.settings, self.story = None, {}, []
        self.toolkit = draw.choice(TOOLKITS)
        self.listed = None  # the GPUs in the checkpoint now
        self.allotted = None  # the first that the reconciler saw there
        self.is_broken = self.is_lost = self.is_recorded = False
        self.is_all_ours = False  # the last loss took even the devices of the spec
        self.taken = set()  # on purpose, and seen by the reconciler
        self.released = set()  # by the command, which leaves them open until the next loss
        self.unseen = set()  # added or taken since the reconciler's last look
        self.either = set()  # a loss came before that look
        self.child = None
        self.child_may, self.child_must = set(), set()

    def begin(self):
        """Does what the runtime and the toolkit would, and asks the kernel what came of it."""
        bench, draw = self.bench, self.draw
        way, is_pod = draw.choice(WAYS), draw.random() < 0.6
        minors = (
            list(range(4)) if way in ("all", "mig", "monitor") else draw.sample(range(4), draw.randint(1, 2))
        )
        nodes = {"mig": [f"nvidia-caps/nvidia-cap{minor}" for minor in INSTANCES], "monitor": ["nvidia-caps"]}
        options = bench.by_hook(
            *minors, variable="all" if len(minors) == 4 else None, nodes=nodes.get(way, ())
        )
        self.mounted = with_companions(*minors) | (INSTANCE_CAPS if way in nodes else set())
        if way == "monitor":
            options |= {"env": [*options["env"], "NVIDIA_MIG_MONITOR_DEVICES=all"], "caps": ["CAP_SYS_ADMIN"]}
            self.mounted.add("511:2")
        elif way == "swarm":
            options["env"] = [f"DOCKER_RESOURCE_GPU={UUIDS[minors[0]]}"]
        in_spec = {"device": minors, "cdi": minors, "both": [draw.randrange(4)]}.get(way, ())
        options["devices"] = {f"/dev/nvidia{minor}": f"195:{minor}" for minor in in_spec}
        if way == "cdi":
            options["devices"] |= {"/dev/nvidiactl": files.CONTROL, "/dev/nvidia-uvm": files.UVM}
        has_hook = way not in ("device", "cdi", "plain runc")
        if not has_hook or (self.toolkit.get("hardened") and way not in ("monitor", "swarm")):
            options, self.mounted = options | {"hook": has_hook, "mounted": ()}, set()
        options["granted"] = () if self.toolkit.get("no_cgroups") else self.mounted

        bench.set_toolkit(**self.toolkit)
        bench.allocate()
        self.container = (bench.pod if is_pod else bench.container)(**options)
        if way == "user namespace":
            self.container.tell("userns")
        self.in_spec, self.can_mount = set(options["devices"].values()), way != "user namespace"
        self.runtimes_rules = [*BASE, *shapes.allow(*self.in_spec)]
        self.had = self.container.allowed(EVERY)
        self.story.append(f"{way} {minors}, pod={is_pod}, {self.toolkit}: had {sorted(self.had)}")
        if is_pod and draw.random() < 0.7:
            self.allocate(minors if draw.random() < 0.5 else minors[:1])
        self.is_pod = is_pod

    def allocate(self, minors):
        self.story.append(f"allocate {minors}")
        self.bench.entries.clear()
        self.bench.allocate(*[files.entry(self.container.uid, [UUIDS[m] for m in minors])] if minors else [])
        self.listed, self.is_broken = {f"195:{minor}" for minor in minors} or None, False

    def take(self, step):
        bench, draw, container = self.bench, self.draw, self.container
        self.story.append(step)
        if step in ("wipe", "erase"):
            self.lose(keeps_spec=step == "erase")
        elif step in ("close", "remove", "add"):
            self.edit(step)
        elif step in ("release", "undo"):
            self.command(undo=step == "undo")
        elif step == "narrow" and container.version == 1:
            self.edit_child()
        elif step == "toolkit":
            bench.set_toolkit(**draw.choice(TOOLKITS))
        elif step == "checkpoint" and self.is_pod:
            if draw.random() < 0.2:
                files.write(bench.checkpoint, "{")
                self.listed, self.is_broken = None, True
            else:
                self.allocate(draw.sample(range(4), draw.randint(0, 2)))
        elif step == "exclude":
            self.configure(exclude=[] if self.settings.get("exclude") else [container.id])
            if self.daemon:
                self.daemon.reload()
        elif step in ("start", "observe", "stop"):
            self.stop()
            self.configure(dry_run=step == "observe")
            self.daemon = None if step == "stop" else ThreadedDaemon(bench)
        elif step == "once" and not self.settings.get("dry_run"):
            report = bench.once()
            self.was_seen()
            assert not (problem := self.problem(report)), problem

    def lose(self, *, keeps_spec):
        container, kept = self.container, self.in_spec if keeps_spec else set()
        self.is_lost, self.is_all_ours = True, not keeps_spec
        self.either |= self.unseen
        self.taken |= self.released
        self.unseen, self.released = set(), set()
        # The owner's own list may allow one again.
        self.either |= self.taken & kept
        self.taken -= kept
        if self.child:
            # As an old runc does, because the kernel refuses `a` in a cgroup with children.
            container.set_access(kept)
        elif container.version == 2 and keeps_spec:
            container.replace_programs(self.runtimes_rules)
        else:
            container.wipe(self.runtimes_rules if keeps_spec else BASE)

    def edit(self, step):
        """Root changes one GPU of a container that is working."""
        if self.is_lost and not self.daemon:
            self.take("once")
        container, now = self.container, self.container.allowed(EVERY)
        choices = GPUS - now - self.unseen if step == "add" else GPUS & now & self.wanted() - self.unseen
        is_working = files.CONTROL in now and self.wanted() <= now and (step == "close" or self.can_mount)
        if not (choices and is_working and self.mounted) or self.settings.get("exclude"):
            return
        gpu = self.draw.choice(sorted(choices))
        name, left = f"nvidia{gpu[-1]}", now ^ {gpu}
        if left & self.wanted() == self.in_spec & self.wanted():
            return  # a wipe leaves the same
        self.story.append(gpu)
        self.unseen.add(gpu)
        self.is_all_ours = False
        self.is_lost |= step != "add"
        if step == "add":
            if gpu not in self.mounted:
                container.mount(name)
            self.mounted, self.had = self.mounted | {gpu}, self.had | {gpu}
            self.taken.discard(gpu)
            self.released.discard(gpu)
        elif step == "remove" and gpu in self.mounted:
            container.unmount(name)
            self.mounted = self.mounted - {gpu}
        container.take(gpu) if step == "close" else container.set_access(left)

    def command(self, *, undo):
        """`reconciler release`, which is also a look and a repair."""
        if self.settings.get("exclude") or self.settings.get("dry_run") or self.is_broken:
            return
        entry = self.bench.once().of(self.container) or {}
        self.was_seen()
        if choices := GPUS.intersection(entry.get("released" if undo else "expected", ())):
            gpu = self.draw.choice(sorted(choices))
            self.story.append(gpu)
            self.bench.release(self.container.id, f"nvidia{gpu[-1]}", undo=undo)
            self.taken.discard(gpu)
            self.either.discard(gpu)
            (self.released.discard if undo else self.released.add)(gpu)
            self.either |= INSTANCE_CAPS if gpu == "195:1" else set()  # they are on that GPU

    def edit_child(self):
        if not self.child:
            self.child = self.container.child("job").start()
            self.child_may = self.child.allowed(EVERY)
            self.check()
        if (choices := GPUS & self.child.allowed(EVERY)) and self.draw.random() < 0.7:
            self.story.append(gpu := self.draw.choice(sorted(choices)))
            self.child.deny(gpu)
            self.child_must.discard(gpu)

    def configure(self, **settings):
        self.settings |= settings
        self.bench.configure(**self.settings)

    def stop(self):
        if self.daemon:
            self.daemon.stop()
            self.daemon = None

    def was_seen(self):
        self.allotted = self.allotted or self.listed
        if self.settings.get("exclude") or (self.is_broken and not self.is_recorded):
            return
        self.is_recorded |= not self.is_lost
        now = self.container.allowed(EVERY)
        self.taken |= self.unseen - now
        self.either -= self.unseen
        self.unseen = set()
        if self.child and self.wanted() <= now:
            self.child_must = self.child.allowed(EVERY) & self.wanted()
            self.child_may -= self.wanted() - self.child_must

    def wanted(self):
        given = self.had if self.allotted is None else self.had - (GPUS - self.allotted) - INSTANCE_CAPS
        return given - self.taken - self.released - self.either

    def check(self):
        self.check_nothing_new()
        if self.daemon:
            self.allotted = self.allotted or self.listed
            wait_until(lambda: not self.daemons_problem(), self.daemons_problem)
            self.was_seen()
        self.check_nothing_new()

    def check_nothing_new(self):
        assert self.container.allowed(EVERY) <= self.had - self.taken
        assert not self.child or self.child.allowed(EVERY) <= self.child_may - self.taken

    def daemons_problem(self):
        report = self.daemon.report()
        views = [each.of(self.container) or {} for each in (report, self.bench.once(dry_run=True))]
        keys = ("expected", "in_doubt", "missing", "released")
        daemons, onces = ([view.get(key, []) for key in keys] for view in views)
        if daemons != onces or not self.daemon.is_idle():
            return f"the daemon and once to agree: {daemons}, {onces}"
        return self.problem(report)

    def problem(self, report):
        container = self.container
        state, allowed = report.state(container), container.allowed(EVERY)
        lacking = self.wanted() - self.unseen - allowed
        if self.child:
            lacking |= self.child_must & self.wanted() - self.unseen - self.child.allowed(EVERY)
        may_withdraw = self.is_all_ours and self.allotted and not self.settings.get("dry_run")
        if may_withdraw and (beyond := allowed & (GPUS | INSTANCE_CAPS) - self.allotted):
            return f"our grants of {sorted(beyond)} to be withdrawn"
        if self.settings.get("exclude"):
            return "" if state == "ignored" or not lacking else f"it to be ignored, not {state}"
        if (
            wrong := self.wanted().intersection((report.of(container) or {}).get("released", ()))
            - self.unseen
        ):
            return f"{sorted(wrong)} to be kept, since nobody took it"
        if lacking and not (report.status and state in ("unknown", "drifted") and report.messages(container)):
            return f"{sorted(lacking)} to be repaired or reported; it is {state}"
        if lacking and self.is_recorded and not self.settings.get("dry_run"):
            return f"{sorted(lacking)} to be repaired, since it was seen healthy"
        return ""


@pytest.mark.parametrize("version", [1, 2], ids=["v1", "v2"])
def test_nothing_opens_that_was_closed_and_no_loss_goes_unreported(version, monkeypatch):
    # These wipes come as soon as the last is repaired, which would otherwise count as a fight.
    monkeypatch.setattr(RepairPacer, "SHORT_LIFE", -1e9)
    replayed = os.environ.get("HISTORY")
    endings = Counter()
    for seed in [int(replayed)] if replayed else range(version, 2 * size(30, 1000) + 1, 2):
        draw = random.Random(seed)
        with Bench(version) as bench:
            history = History(bench, draw)
            try:
                history.begin()
                steps = draw.choices(STEPS, k=draw.randint(3, 16))
                # Each ends with a loss that the daemon is free to repair.
                for step in (*steps, *["exclude"] * (steps.count("exclude") % 2), "wipe", "start"):
                    history.take(step)
                    history.check()
                endings[history.daemon.report().state(history.container)] += 1
            except BaseException:
                print(f"HISTORY={seed}", *history.story, sep="\n  ")
                raise
            finally:
                history.stop()
    print(f"\n{endings.total()} histories ended as {dict(endings)}")
    assert replayed or endings["repaired"] + endings["ok"] > endings.total() / 3, (
        "too few repairs to prove much"
    )
