"""Decides which programs of one v2 cgroup to replace and which to drop. Pure.

Every attached program must allow a device, so we replace each program that denies the GPU with a copy that
allows it. The original's owner cannot detach our copy, so we detach it when the owner would have detached
the original:

- systemd keeps one program per unit. We drop our copy when systemd attaches a newer program, or when the
  unit no longer has a device policy.
- A runtime that stacks programs never detaches them, so our copies stay too. Copies with the same body
  give the same verdicts, so only the latest is kept.

Drops come after replacements, so the cgroup never allows more than the owner's policy plus our grants.
Ties are broken by id, so two reconcilers never each drop what the other one keeps.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reconciler.cgroup.bpf import BPF_CGROUP_MAX_PROGS
from reconciler.cgroup.program import Owner, Program
from reconciler.core.devices import Grant, Request
from reconciler.core.goal import Goal


class Replace(NamedTuple):
    old: Program
    source: Program
    grants: tuple[Grant, ...]
    is_presumed: bool = False  # it has no name, and only its instructions suggest that it is systemd's


class Drop(NamedTuple):
    old: Program


class Plan(NamedTuple):
    changes: list[Replace | Drop]
    unsettled: bool


def plan(
    programs: Sequence[Program], required: Sequence[Request], goal: Goal, is_loaded: Callable[[int], bool]
) -> Plan:
    """`is_loaded` tells whether anybody still holds the program with that id."""
    ended, unsettled = _ended(programs, goal, is_loaded)
    ended_ids = {program.id for program in ended}
    staying = [program for program in programs if program.id not in ended_ids]

    replacements: list[Replace] = []
    duplicates = []
    bodies = set()
    has_nameless_copy = any(p.is_copy and p.owner == Owner.NAMELESS_SYSTEMD for p in programs)
    for program in sorted(staying, key=_age, reverse=True):
        denies = not all(map(program.logic.allows, required))
        if not denies and not program.is_copy:
            continue
        if (program.owner, program.body) in bodies:
            duplicates.append(program)
        elif (outlived := goal.ended(program.grants)) or denies:
            grants = goal.grants
            if program.grants:
                kept = [each for grant in program.grants for each in outlived.get(grant, (grant,))]
                grants = tuple(sorted({grant.number: grant for grant in (*kept, *grants)}.values()))
            replacements.append(
                Replace(program, program, grants, _is_nameless_original(program) and not has_nameless_copy)
            )
        bodies.add((program.owner, program.body))

    if ended and not replacements and len(staying) == 1 and _is_nameless_original(staying[0]):
        # Up to 249 systemd detaches its program during a reload, so a copy of it has to stay attached.
        replacements.append(Replace(ended.pop(), staying[0], goal.grants))

    drops = [Drop(program) for program in ended + duplicates]
    # At the limit of 64 programs even a replacement is refused, so one drop has to go first.
    early = int(len(programs) >= BPF_CGROUP_MAX_PROGS)
    return Plan([*drops[:early], *replacements, *drops[early:]], unsettled)


def current(programs: Sequence[Program]) -> list[Program]:
    """The programs without those of systemd that a newer one has superseded."""
    latest = _latest_of_systemd(programs)
    return [program for program in programs if program.owner == Owner.OTHER or program is latest]


def _latest_of_systemd(programs: Sequence[Program]) -> Program | None:
    return max((program for program in programs if program.owner != Owner.OTHER), key=_age, default=None)


def _age(program: Program) -> tuple[int, bool, int]:
    # An original beside its own copy counts as newer: systemd attaches a pinned program again on each reload.
    return program.born, not program.is_copy, program.id


def _is_nameless_original(program: Program) -> bool:
    return program.owner == Owner.NAMELESS_SYSTEMD and not program.is_copy


def _ended(
    programs: Sequence[Program], goal: Goal, is_loaded: Callable[[int], bool]
) -> tuple[list[Program], bool]:
    """Our copies of programs that systemd no longer uses, and whether it is about to close another."""
    latest = _latest_of_systemd(programs)
    ended = []
    unsettled = False
    for program in programs:
        if not latest or not program.is_copy or program.owner == Owner.OTHER:
            continue
        if latest.born > program.born:
            # A nameless program may not be systemd's, so wait until the original has been closed.
            if latest.owner == Owner.SYSTEMD or latest.body == program.body or not is_loaded(program.origin):
                ended.append(program)
            else:
                unsettled = True
        elif goal.systemd_lifted and not is_loaded(program.origin):
            ended.append(program)
    return ended, unsettled
