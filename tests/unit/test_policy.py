"""What may be told to systemd. The rig checks the outcome on systemd 252; older ones are covered here."""

import pytest

from reconciler.core import devices, nodes
from reconciler.core.devices import CHAR, READ, Driver, Grant, Request, covered, grants_for, witnesses
from reconciler.core.filters import DesiredFilter
from reconciler.core.inventory import Gpu, Inventory, Registration
from reconciler.prevention.policy import ObstacleError, Policy, Unit
from reconciler.sources import bundle
from tests.workbench import files

NAMES = {136: "pts", 195: "nvidia-frontend", 508: "nvidia-uvm"}
INVENTORY = Inventory(
    True, (Gpu("a", 0), Gpu("b", 1)), tuple(Registration(CHAR, *pair) for pair in NAMES.items())
)
NEEDED = tuple(INVENTORY.devices([INVENTORY.gpus[0].node, nodes.UVM]))
HOST = {"/dev/null": Request(CHAR, 1, 3), **{device.path: device.request for device in NEEDED}}
LISTED = (("/dev/null", "rwm"), ("char-pts", "rwm"))
ALLOWED = "c 1:3 rwm\nc 136:* rwm\nc 195:0 rw\nc 508:0 rw\n"


class Listed:
    has_list = True

    def __init__(self, text):
        self.rules = devices.parse_list(text.encode())

    def allows(self, request):
        return covered(self.rules, request)

    def witnesses(self):
        return witnesses(self.rules)


def policy(allow=LISTED, version=252, host=HOST, kind="strict"):
    return Policy(Unit("a.scope", "/a.scope", kind, allow), version, INVENTORY, host.get)


def addition(unit, allowed=ALLOWED, whole_major=False, **spec):
    goal = DesiredFilter(NEEDED, grants_for(NEEDED, whole_major=whole_major), INVENTORY.gpu_devices)
    return dict(unit.addition(goal, bundle.parse(files.spec(**spec)), Listed(allowed)).entries)


@pytest.mark.parametrize(
    ("version", "whole_major", "entries"),
    [
        (252, False, ["/dev/char/195:0", "/dev/char/508:0"]),
        (239, False, ["/dev/nvidia0", "/dev/nvidia-uvm"]),
        (252, True, ["char-195", "char-508"]),
        (239, True, ["char-nvidia-frontend", "char-nvidia-uvm"]),
    ],
)
def test_entries_are_in_a_form_that_this_systemd_reads(version, whole_major, entries):
    added = addition(policy(version=version), whole_major=whole_major)
    assert added == dict.fromkeys(entries, "rwm")
    assert policy(version=version).omits(NEEDED) == list(NEEDED)
    assert policy((*LISTED, *added.items()), version).omits(NEEDED) == []


def test_below_240_a_number_means_nothing_without_its_link():
    assert policy((*LISTED, ("/dev/char/195:0", "rwm")), 239).omits(NEEDED) == list(NEEDED)


def test_below_240_a_stale_node_is_never_named():
    with pytest.raises(ObstacleError, match="needs a node on the host for `c 508:0"):
        addition(policy(version=239, host=HOST | {"/dev/nvidia-uvm": Request(CHAR, 250, 0)}))


def test_a_unit_without_a_filter_omits_nothing():
    assert policy((), kind="auto").omits(NEEDED) == []
    assert policy((), kind="closed").omits(NEEDED) == list(NEEDED)


def test_what_the_runtime_left_out_of_the_unit_is_carried_along():
    added = addition(
        policy(), ALLOWED + "c 10:200 rwm\nc 10:229 r\n", devices={"/dev/fuse": "10:229"}, access="r"
    )
    assert (added["/dev/char/10:200"], added["/dev/char/10:229"]) == ("rwm", "r")


@pytest.mark.parametrize(
    ("allowed", "spec", "message"),
    [
        (ALLOWED + "c 10:229 rw\n", {}, "remove another program's grant: `c 10:229"),
        (ALLOWED + "c 231:* r\n", {}, "remove another program's grant: `c 231:\\*"),
        (ALLOWED + "c 195:1 rw\n", {"devices": {"/dev/nvidia1": "195:1"}}, "`c 195:1"),
        ("a *:* rwm\n", {}, "remove another program"),
        (ALLOWED.replace("c 1:3 rwm\n", ""), {}, "lift a denial of `c 1:3"),
    ],
)
def test_nothing_is_told_that_would_change_another_verdict(allowed, spec, message):
    with pytest.raises(ObstacleError, match=message):
        addition(policy(), allowed, **spec)


@pytest.mark.parametrize(("prior", "left"), [(0, "m"), (READ, "r")])
def test_a_withdrawal_only_overwrites_our_stale_entry(prior, left):
    unit = policy((*LISTED, ("/dev/char/510:0", "rwm"), ("/dev/char/510:1", "rwm")))
    goal = DesiredFilter(NEEDED, grants_for(NEEDED, whole_major=False), majors=INVENTORY.majors)
    actual = Listed(ALLOWED + "c 510:1 rwm\n")
    ours = {Grant(Driver.UVM, 510, 0): prior}
    change = unit.revision(goal, bundle.parse(files.spec()), actual, ours, adding=False)
    assert change.entries == (("/dev/char/510:0", left),)


def test_what_is_left_of_an_ended_entry_is_no_obstacle_where_nothing_else_allows_mknod():
    listed = (*(entry for entry in LISTED if entry[1] != "m"), ("/dev/char/510:0", "m"))
    allowed = "".join(line for line in ALLOWED.splitlines(keepends=True) if not line.endswith(" m\n"))
    assert addition(policy(listed), allowed)["/dev/char/195:0"] == "rwm"


def test_a_withdrawal_is_refused_where_the_call_would_lift_anothers_denial():
    ours = {Grant(Driver.UVM, 510, 0): 0}
    unit = policy((*LISTED, ("/dev/char/195:0", "rwm"), ("/dev/char/510:0", "rwm")))
    goal = DesiredFilter(NEEDED, grants_for(NEEDED, whole_major=False), majors=INVENTORY.majors)
    spec = bundle.parse(files.spec())
    change = unit.revision(goal, spec, Listed(ALLOWED), ours, adding=True)
    assert dict(change.entries) == {"/dev/char/510:0": "m", "/dev/char/508:0": "rwm"}
    for adding in (True, False):
        with pytest.raises(ObstacleError, match="lift a denial of `c 1:3"):
            unit.revision(goal, spec, Listed(ALLOWED.replace("c 1:3 rwm\n", "")), ours, adding=adding)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_before_240_a_reload_turns_char_star_into_one_rule_for_each_major(is_reloaded):
    unit = (*LISTED, ("char-*", "m"))
    # nvidia-uvm was loaded after the reload.
    mknod = "c 136:* m\nc 195:* m\n" if is_reloaded else "c *:* m\n"
    assert list(addition(policy(unit, 239), ALLOWED + mknod)) == ["/dev/nvidia0", "/dev/nvidia-uvm"]
    if is_reloaded:
        with pytest.raises(ObstacleError, match="would lift a denial"):
            addition(policy(unit, 252), ALLOWED + mknod)


def test_before_240_char_star_still_lifts_no_denial_of_a_gpu():
    with pytest.raises(ObstacleError, match="would lift a denial of `c 195"):
        addition(policy((*LISTED, ("char-*", "rwm")), 239), ALLOWED.replace("c 195:0 rw\n", ""))
