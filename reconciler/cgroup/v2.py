"""cgroup v2: read the attached and inherited device programs, and make the changes that `program` plans.

Every program on the cgroup and on its ancestors must allow a device (__cgroup_bpf_check_dev_permission in
kernel/bpf/cgroup.c). BPF_F_REPLACE swaps one atomically, and fails with ENOENT if its owner was quicker
(find_attach_entry). We change only the programs on the container's own cgroups.
"""

import errno
import os
import time
from collections.abc import Hashable, Sequence, Set
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from reconciler.base.cached import cached
from reconciler.base.errors import GoneError, UnreadableError, reason
from reconciler.cgroup import bpf, probe
from reconciler.cgroup.directory import Directory
from reconciler.cgroup.interpreter import LONG_PROGRAM, Logic, logic_of
from reconciler.cgroup.observer import is_observer
from reconciler.cgroup.program import (
    COPY_NAME,
    DENY_ALL,
    SYSTEMD_TAIL,
    Owner,
    Plan,
    Program,
    Replace,
    copy_of,
    current_programs,
    has_systemds_shape,
    plan_changes,
    recognise,
)
from reconciler.core.devices import ANY, BLOCK, CHAR, OTHER_MAJOR, OTHER_MINOR, Device, Grant, Request
from reconciler.core.filters import DesiredFilter, ProgramLoad, RuleSet, Write
from reconciler.core.nodes import OPEN_ANY_GPU, OPEN_CONTROL

READ_ATTEMPTS = 20
# How long we poll for systemd to close its old program. After that, the sweep notices it.
SETTLING_NS = 2 * 10**9

# For a cgroup above the root of our mount, or one that was removed meanwhile.
_UNNAMED_CGROUP = "a cgroup that is not the container's"


class HiddenError(UnreadableError):
    """The kernel does not show us a program's instructions, as under bpf_jit_harden=2."""


class Attachment(NamedTuple):
    directory: Directory
    flags: int
    programs: list[Program]


class V2Layer:
    def __init__(self, chain: Sequence[Directory], *, own: bool) -> None:
        """`chain` lists the container's cgroups, from the top one to the one that holds its processes."""
        self._leaf = chain[-1]
        self._own = chain if own else ()
        self._known: dict[int, Program | None] = {}  # a loaded program never changes
        self._last_ids: object = None
        self._probed: tuple[object, frozenset[Request]] = (None, frozenset())

    def read(self, desired: DesiredFilter) -> "V2View":
        for _ in range(READ_ATTEMPTS):
            try:
                effective, _ = bpf.query(self._leaf.fd, effective=True)
                attached = [bpf.query(directory.fd) for directory in self._own]
                # The queries are not one atomic read.
                has_changed = (effective, attached) != self._last_ids
                if effective and has_changed and bpf.query(self._leaf.fd, effective=True)[0] != effective:
                    continue
                self._known = {i: self._known[i] if i in self._known else _read_program(i) for i in effective}
            except OSError as error:
                if not self._leaf.exists():
                    raise GoneError from error
                if error.errno == errno.ENOENT:
                    continue
                raise UnreadableError(f"cannot list the device programs: {reason(error)}") from error
            self._last_ids = effective, attached
            known = {i: program for i, program in self._known.items() if program}
            effective = tuple(i for i in effective if i in known)
            attachments = [
                Attachment(directory, flags, [known[i] for i in ids if i in known])
                for directory, (ids, flags) in zip(self._own, attached, strict=True)
            ]
            inherited = list(effective)
            for attachment in attachments:
                for program in attachment.programs:
                    if program.id in inherited:
                        inherited.remove(program.id)
            return V2View(desired, effective, attachments, [known[i] for i in inherited], self._leaf)
        raise UnreadableError("the device programs change faster than they can be read")

    def probe(self, devices: Set[Device], devs: Sequence[str]) -> frozenset[Request]:
        """Asks the kernel which of them the programs deny, once for each set of programs. Raises OSError."""
        question = bpf.query(self._leaf.fd, effective=True)[0], devices
        if self._probed[0] != question:
            self._probed = question, probe.denied_devices(self._leaf, list(devices), devs)
        return self._probed[1]

    def hand_back(self) -> None:
        """Puts systemd's own program in the place of our copy, which undoes the repair. Raises OSError."""
        for attachment in self.read(DesiredFilter()).attachments:
            for copy in attachment.programs:
                if copy.is_copy and copy.owner != Owner.OTHER and _is_loaded(copy.origin):
                    with bpf.opened(copy.id) as old, bpf.opened(copy.origin) as original:
                        _swap(attachment, old, original, copy.id)

    def close(self) -> None:
        self._known.clear()


def _read_program(program_id: int) -> Program | None:
    """None for an observer, which has no part in any verdict."""
    try:
        with bpf.opened(program_id) as fd:
            return recognise(program_id, *bpf.info(fd))
    except FileNotFoundError:
        raise
    except (OSError, UnreadableError) as error:
        with suppress(OSError):
            if is_observer(program_id):
                return None
        kind = HiddenError if isinstance(error, PermissionError) else UnreadableError
        raise kind(f"cannot read device program {program_id}: {reason(error)}") from error


def children_without_gpus(directory: Directory, subgroup: str, first_pid: int) -> list[str]:
    """The child cgroups whose own programs keep a job from its GPUs.

    A container may restrict its children as it likes. So a denial counts only beside a program that names
    nvidiactl, as after a wipe by a systemd in the container, or if it holds the container's first process.
    """
    found = []
    for path in (each for each in directory.descendants() if each != subgroup):
        with suppress(GoneError, FileNotFoundError), closing(directory.child(path)) as child:
            try:
                programs = [each.logic for each in map(_read_program, bpf.query(child.fd)[0]) if each]
            except UnreadableError:
                found += [path] if child.pids() else []
                continue
            if not all(program.allows(OPEN_CONTROL) for program in programs) and (pids := child.pids()):
                was_given = any(
                    each.allows(OPEN_CONTROL) and not each.allows(OPEN_ANY_GPU) for each in programs
                )
                found += [path] if was_given or first_pid in pids else []
    return found


def denies_by_itself(directory: Directory, path: str, subgroup: str, request: Request) -> bool:
    """Whether a program on that child cgroup, or between it and the container's own, denies the request."""
    while path not in ("", subgroup):
        with suppress(GoneError, OSError, UnreadableError), closing(directory.child(path)) as child:
            programs = filter(None, map(_read_program, bpf.query(child.fd)[0]))
            if not all(program.logic.allows(request) for program in programs):
                return True
        path = os.path.dirname(path)
    return False


def _is_loaded(program_id: int) -> bool:
    try:
        with bpf.opened(program_id):
            return True
    except OSError as error:
        return error.errno != errno.ENOENT


@dataclass(frozen=True)
class V2View:
    desired: DesiredFilter
    effective: tuple[int, ...]
    attachments: list[Attachment]
    inherited: list[Program]
    leaf: Directory
    has_list = False
    child_cgroups = doubts = ()

    @property
    def is_large(self) -> bool:
        return sum(len(program.logic.code) for program in self._programs) > 2 * LONG_PROGRAM

    @cached
    def _programs(self) -> list[Program]:
        return self.inherited + self._own

    @property
    def _own(self) -> list[Program]:
        return [program for each in self.attachments for program in each.programs]

    @cached
    def _not_systemds(self) -> list[Program]:
        return [p for p in self._own if p.owner == Owner.OTHER and not has_systemds_shape(p.body)]

    @property
    def lacks_systemds_program(self) -> bool:
        return len(self._not_systemds) == len(self._own)

    @property
    def _bans(self) -> list[Program]:
        """Before 251 systemd's program for an empty list looks like anybody's ban on all devices.

        So it counts for as long as it is attached, even beside a newer program of systemd's.
        """
        return [p for p in self._own if p.owner != Owner.SYSTEMD and p.body == DENY_ALL]

    @property
    def other_programs(self) -> list[Logic]:
        return [program.logic for program in self._not_systemds + self._bans]

    @property
    def has_copies(self) -> bool:
        return any(program.is_copy for program in self._own)

    @cached
    def _plans(self) -> list[tuple[Attachment, Plan]]:
        required = [device.request for device in self.desired.needed] if self.desired.grants else []
        if not all(map(self.allows, required)):
            # A repair that grants a whole major has to open it in every program.
            required += [Request(CHAR, g.major, OTHER_MINOR) for g in self.desired.grants if g.minor == ANY]
        return [
            (each, plan_changes(each.programs, required, self.desired, _is_loaded))
            for each in self.attachments
        ]

    @cached
    def fingerprint(self) -> Hashable:
        # systemd lifts a policy by closing its program, which changes nothing that is attached.
        originals = [p.origin for p in self._programs if p.is_copy and p.owner != Owner.OTHER]
        return self.effective, tuple(map(_is_loaded, originals))

    @property
    def unsettled(self) -> bool:
        if not any(plan.unsettled for _, plan in self._plans):
            return False
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - max(p.born for p in self._programs) < SETTLING_NS

    def allows(self, request: Request) -> bool:
        return all(program.logic.allows(request) for program in self._programs)

    def owner_allows(self, request: Request) -> bool:
        programs = self.inherited + self._current + self._bans
        return all(logic_of(program.body).allows(request) for program in programs)

    def declares(self, request: Request) -> bool:
        # systemd attaches its new program before it detaches the old one, which counts until then.
        originals = [program for program in self._own if not program.is_copy]
        return all(logic_of(program.body).allows(request) for program in originals + self._current)

    @property
    def _current(self) -> list[Program]:
        return [program for each in self.attachments for program in current_programs(each.programs)]

    def denier(self, device: Device) -> str | None:
        request = device.request
        if self.allows(request):
            return None
        above = [
            f"{program} on {self._cgroups_of_inherited.get(program.id, _UNNAMED_CGROUP)}"
            for program in self.inherited
            if not program.logic.allows(request)
        ]
        own = [
            f"{program} on {each.directory.cgroup}"
            for each in self.attachments
            for program in each.programs
            if not program.logic.allows(request)
        ]
        return "; ".join(above + own)

    @cached
    def _cgroups_of_inherited(self) -> dict[int, str]:
        """The cgroup of each inherited program. It is looked up only when one of them denies a device."""
        places: dict[int, str] = {}
        top = self.attachments[0].directory if self.attachments else self.leaf
        with suppress(GoneError, OSError):
            for directory in islice(top.lineage(), bool(self.attachments), None):
                places = dict.fromkeys(bpf.query(directory.fd)[0], directory.cgroup) | places
        return places

    def program_loads(self, denied: Sequence[Device]) -> list[ProgramLoad]:
        return [
            ProgramLoad(
                program.born / 1e9,
                is_systemds=program.owner != Owner.OTHER,
                is_copy=program.is_copy,
                denies=not all(program.logic.allows(device.request) for device in denied),
                has_systemds_rules=program.body.endswith(SYSTEMD_TAIL),
                is_inherited=program in self.inherited,
            )
            for program in self._programs
        ]

    def beyond_reach(self, device: Device) -> bool:
        return any(not program.logic.allows(device.request) for program in self.inherited)

    def denied_above(self, devices: Sequence[Device]) -> set[Device]:
        return set(filter(self.beyond_reach, devices))

    def witnesses(self) -> set[Request]:
        others = {Request(kind, OTHER_MAJOR, OTHER_MINOR) for kind in (BLOCK, CHAR)}
        return others.union(*(program.logic.witnesses() for program in self._programs))

    def named_minors(self, major: int) -> set[int]:
        return {minor for each in self._programs for minor in each.logic.verdicts_on(major)} - {OTHER_MINOR}

    def rule_sets(self, majors: Set[int], started: int) -> list[RuleSet]:
        # systemd's program says what the unit lists, and that may have come from us.
        return [
            RuleSet(logic_of(program.body).allowed_numbers(majors), True, program.born <= started)
            for program in self._not_systemds
        ]

    def outlived(self) -> set[Grant]:
        return set(self.desired.ended(grant for program in self._own for grant in program.grants))

    def plan(self) -> list[Write]:
        return [
            ReplaceProgram(attachment, change)
            if isinstance(change, Replace)
            else DetachProgram(attachment, change.old)
            for attachment, plan in self._plans
            for change in plan.changes
        ]


class ReplaceProgram(NamedTuple):
    attachment: Attachment
    change: Replace

    @property
    def summary(self) -> str:
        return f"replace {self.change.old}"

    def run(self) -> None:
        attachment, change = self
        with bpf.loaded(copy_of(change.source, change.grants), COPY_NAME) as new:
            with bpf.opened(change.old.id) as old:
                _swap(attachment, old, new, change.old.id)
            # systemd holds its program open. If the swap unloaded this one, it only looked like
            # systemd's, so the copy must be marked as one that a reload does not supersede.
            if change.is_presumed and not _is_loaded(change.old.id):
                code = copy_of(replace(change.source, owner=Owner.OTHER), change.grants)
                with bpf.loaded(code, COPY_NAME) as lasting:
                    _swap(attachment, new, lasting, None)


class DetachProgram(NamedTuple):
    attachment: Attachment
    program: Program

    @property
    def summary(self) -> str:
        return f"drop {self.program}"

    def run(self) -> None:
        with bpf.opened(self.program.id) as old:
            bpf.detach(self.attachment.directory.fd, old)


def _swap(attachment: Attachment, old: int, new: int, old_id: int | None) -> None:
    cgroup = attachment.directory.fd

    def is_attached() -> bool:
        return old_id in bpf.query(cgroup)[0]

    if not attachment.flags & bpf.BPF_F_ALLOW_MULTI:
        # In this mode an attach replaces whatever is there, so check at the last moment.
        if old_id and not is_attached():
            raise OSError(errno.ENOENT, "the program was detached meanwhile")
        bpf.attach(cgroup, new, attachment.flags)
        return
    try:
        bpf.attach(cgroup, new, bpf.BPF_F_ALLOW_MULTI | bpf.BPF_F_REPLACE, old)
    except OSError as error:
        if error.errno == errno.ENOENT and is_attached():
            raise OSError(errno.EBUSY, "the program is attached through a link") from error
        if error.errno == errno.E2BIG:
            raise OSError(errno.E2BIG, "the cgroup is at the limit of 64 programs") from error
        if error.errno != errno.EINVAL:
            raise
        # This kernel lacks BPF_F_REPLACE. We attach first, so that the cgroup always has a filter.
        bpf.attach(cgroup, new)
        bpf.detach(cgroup, old)
