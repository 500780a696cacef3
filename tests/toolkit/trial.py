"""Starts containers, notes what the kernel lets each open, and holds the reconciler to that."""

import contextlib
from dataclasses import dataclass

from tests.e2e.steps import repair_once, replay_systemd, start_daemon, wait_for_metric
from tests.rig import Container, paused, wait_until

from .cases import Case
from .devices import ALLOTTABLE, DRM, PROBED, WITH_NODES


@dataclass
class Subject:
    """`had` is the kernel's verdict just after the start, before any reconciler ran."""

    case: Case
    container: Container
    had: set

    @property
    def limit(self):
        """The most that it may have after a loss and a repair."""
        return self.had if self.case.allotted is None else self.had - (ALLOTTABLE - self.case.allotted)

    @property
    def due(self):
        """The least. An allocation says nothing of DRM nodes, so a pod that took more may lose those."""
        return self.limit & (WITH_NODES if self.limit == self.had else WITH_NODES - DRM)

    def allowed(self):
        return self.container.allowed(PROBED)


class Trial:
    def __init__(self, rig, setup):
        self.rig, self.setup, self.subjects = rig, setup, {}
        self.configure()
        if setup.mode == "cdi":
            rig.toolkit.generate_cdi_spec()

    def configure(self, **settings):
        self.rig.toolkit.configure(mode=self.setup.mode, **settings)

    def start(self, *cases):
        for case in cases:
            if case.hook and self.setup.mode == "cdi":
                continue
            container = case.start(self.rig)
            subject = self.subjects[case.name] = Subject(case, container, container.allowed(PROBED))
            # An oracle that had gone wrong would let any repair pass.
            compared = ALLOTTABLE if self.setup.uses_cdi else WITH_NODES
            assert subject.had & compared == case.gets & compared, f"{case.name} at its start"

    def rewrite_cgroups(self):
        if self.rig.version == 2:
            self.rig.systemctl("daemon-reload")
        else:
            for subject in self.subjects.values():
                replay_systemd(self.rig, subject.container)

    def lose(self):
        self.rewrite_cgroups()
        kept = {name: subject.allowed() & ALLOTTABLE for name, subject in self.subjects.items()}
        assert not any(kept.values()), f"not everything was lost: {kept}"

    def faults(self, doubted=()):
        """Says how each container differs from its due. Those in `doubted` must lack what is doubtful."""
        found = []
        for name, subject in self.subjects.items():
            withheld = subject.case.doubtful if name in doubted else set()
            allowed = subject.allowed()
            if gained := allowed - (subject.limit - withheld):
                found.append(f"{name} must not have {sorted(gained)}")
            if lacking := subject.due - withheld - allowed:
                found.append(f"{name} lacks {sorted(lacking)}")
        return found

    def check(self, doubted=()):
        faults = self.faults(doubted)
        assert not faults, "\n".join(faults)

    def state(self, report, name):
        return (report.of(self.subjects[name].container) or {}).get("state")

    def findings(self, report, name):
        return [
            finding for finding in report.findings if finding["container"] == self.subjects[name].container.id
        ]

    def first_seen_after_a_loss(self, unsure=()):
        """Returns the report of `once`. On v1 the containers in `unsure` need not be called repaired."""
        self.lose()
        report = repair_once(self.rig)
        # On v2 the program that the hook patched is still there, so nothing is in doubt.
        on_v1 = self.rig.version == 1
        doubted = [name for name, subject in self.subjects.items() if on_v1 and subject.case.doubtful]
        unsure = [name for name in unsure if on_v1 and name in self.subjects]
        self.check(doubted)

        for name in doubted:
            assert self.state(report, name) not in (None, "ok", "repaired", "ignored"), name
            assert self.findings(report, name), name
        sure = [
            name for name, subject in self.subjects.items() if subject.due and name not in doubted + unsure
        ]
        assert {name: self.state(report, name) for name in sure} == dict.fromkeys(sure, "repaired")
        if doubted or not unsure:
            assert (report.status != 0) == bool(doubted), report.findings
        return report

    def vouch_for(self, name):
        return self.rig.reconciler.once(self.subjects[name].container.name, "--trust-mounts")

    def seen_healthy(self, then=lambda: None, daemon=None):
        """The daemon sees them, `then` runs, and the daemon has a loss to repair. `once` has the next."""
        daemon = daemon or start_daemon(self.rig)
        wait_for_metric(self.rig, "containers", sum(bool(s.due) for s in self.subjects.values()), state="ok")
        changed = [name for name, subject in self.subjects.items() if subject.allowed() != subject.had]
        assert not changed, "the daemon changed containers that had lost nothing"
        then()
        with paused(daemon):
            self.lose()
        # The check that follows says more than a timeout would.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.faults(), "the repairs")
        assert daemon.stop() == 0
        self.check()

        # What the daemon saw outlives it, and telling systemd must not widen anything.
        repair_once(self.rig, prevent=True)
        self.rewrite_cgroups()
        report = repair_once(self.rig)
        self.check()
        assert report.status == 0, report.findings
