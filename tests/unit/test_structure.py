"""The rules of the layout that import-linter cannot check."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "reconciler"
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def test_only_two_modules_lie_loose():
    assert {path.stem for path in PACKAGE.glob("[a-z]*.py")} == {"cli", "config"}


def test_each_piece_of_a_containers_state_has_one_writer():
    writers = defaultdict(set)
    for module, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "tracked.state":
                assert ast.unparse(node.value.func) == "tracked.state._replace"
                for keyword in node.value.keywords:
                    writers[keyword.arg].add(module)
    assert writers == {
        "description": {"reconcile.registry"},
        "sharers": {"reconcile.registry"},
        "answers": {"reconcile.lookups"},
        "is_old_runc": {"reconcile.lookups"},
        "check": {"reconcile.engine"},
        "unit": {"prevention.preventer"},
        "fighting": {"daemon.scheduler"},
        "affected": {"incidents.processes"},
        "restart_obstacle": {"daemon.recovery"},
    }


def test_nothing_uses_what_stalls_or_hangs_on_python_3_11():
    """`cached_property` shares one lock between threads, and `wait_for` can swallow a cancellation."""
    for module, tree in SOURCES.items():
        used = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute)}
        assert not used & {"cached_property", "functools.cached_property", "asyncio.wait_for"}, module
