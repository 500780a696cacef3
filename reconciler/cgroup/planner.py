"""Decides which programs of one v2 cgroup to replace and which to drop. Pure.

Every attached program must allow, so each one that denies is swapped for a copy that allows more. The
owner cannot detach a copy, so we do it for them: **a copy lives as long as its original would have.**

- systemd keeps one program per unit. A later one of its programs ends our copy of the earlier one. So
  does a unit that has lost its device policy.
- A runtime that stacks programs never detaches them, so our copies stay too. Copies with the same body
  say the same thing, and only the latest is kept, which changes no verdict.

Drops come after replacements, so the cgroup is never laxer than the owner's latest policy plus the grants.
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
    is_presumed: bool = False  # only its shape says that it is systemd's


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
    twins = []
    bodies = set()
    has_lineage = any(p.is_copy and p.owner == Owner.NAMELESS_SYSTEMD for p in programs)
    for program in sorted(staying, key=_age, reverse=True):
        denies = not all(map(program.logic.allows, required))
        if not denies and not program.is_copy:
            continue
        if (program.owner, program.body) in bodies:
            twins.append(program)
        elif (outlived := goal.ended(program.grants)) or denies:
            grants = goal.grants
            if program.grants:
                kept = [each for grant in program.grants for each in outlived.get(grant, (grant,))]
                grants = tuple(sorted({grant.number: grant for grant in (*kept, *grants)}.values()))
            replacements.append(Replace(program, program, grants, _is_fleeting(program) and not has_lineage))
        bodies.add((program.owner, program.body))

    if ended and not replacements and len(staying) == 1 and _is_fleeting(staying[0]):
        # Up to 249 systemd detaches its program during a reload, so a copy of it stands guard.
        replacements.append(Replace(ended.pop(), staying[0], goal.grants))

    drops = [Drop(program) for program in ended + twins]
    # At the limit even a replacement is refused, so one drop has to go first.
    early = int(len(programs) >= BPF_CGROUP_MAX_PROGS)
    return Plan([*drops[:early], *replacements, *drops[early:]], unsettled)


def current(programs: Sequence[Program]) -> list[Program]:
    """The programs that say what their owners want now."""
    latest = _latest_of_systemd(programs)
    return [program for program in programs if program.owner == Owner.OTHER or program is latest]


def _latest_of_systemd(programs: Sequence[Program]) -> Program | None:
    return max((program for program in programs if program.owner != Owner.OTHER), key=_age, default=None)


def _age(program: Program) -> tuple[int, bool, int]:
    # An original that is attached beside its copy came back later, as a pinned one does on each reload.
    return program.born, not program.is_copy, program.id


def _is_fleeting(program: Program) -> bool:
    return program.owner == Owner.NAMELESS_SYSTEMD and not program.is_copy


def _ended(
    programs: Sequence[Program], goal: Goal, is_loaded: Callable[[int], bool]
) -> tuple[list[Program], bool]:
    """Our copies of programs that systemd has let go of, and whether one more is about to be."""
    latest = _latest_of_systemd(programs)
    ended = []
    unsettled = False
    for program in programs:
        if not latest or not program.is_copy or program.owner == Owner.OTHER:
            continue
        if latest.born > program.born:
            # A shape is weaker evidence than a name, so wait until the owner has closed the original.
            if latest.owner == Owner.SYSTEMD or latest.body == program.body or not is_loaded(program.origin):
                ended.append(program)
            else:
                unsettled = True
        elif goal.systemd_lifted and not is_loaded(program.origin):
            ended.append(program)
    return ended, unsettled
