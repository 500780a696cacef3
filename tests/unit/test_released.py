"""What the first release offered to Python still imports, and takes its old arguments."""

import ast
import copy
import importlib
import inspect
import subprocess
import sys
from enum import EnumType
from pathlib import Path

import pytest

from reconciler import aliases
from tests import released

LISTED = Path(__file__).with_name("released_names.txt").read_text().splitlines()
# These served a design that is gone. docs/architecture.md says which names are public.
REMOVED = ("reconciler.watch.pacing:Sign.FREEZE", "reconciler.watch.pacing:WriterGate.")
REMOVED += ("reconciler.systemd.policy:Change(", "reconciler.systemd.policy:Policy.withdrawal(")
REMOVED += ("reconciler.sources.bundle:Bundle.init_pid(",)


def _parameters(arguments):
    """The names, with "*" before those that can only be given by keyword and "=" after the optional ones."""
    positional = [*arguments.posonlyargs, *arguments.args]
    optional = [False] * (len(positional) - len(arguments.defaults)) + [True] * len(arguments.defaults)
    words = [each.arg + "=" * flag for each, flag in zip(positional, optional, strict=True)]
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return words + [f"*{each.arg}" + "=" * bool(default) for each, default in pairs]


def _offered(owner, body):
    for node in body:
        if isinstance(node, ast.Assign):
            names = [each.id for each in ast.walk(node.targets[0]) if isinstance(each, ast.Name)]
            yield from (f"{owner}{name}" for name in names if not name.startswith("_"))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if node.name == "__init__" or not node.name.startswith("_"):
                is_plain = all("method" in ast.unparse(each) for each in node.decorator_list)
                words = [word for word in _parameters(node.args) if word not in ("self", "cls")]
                name = f"{owner}{node.name}".removesuffix(".__init__")
                yield f"{name}({' '.join(words)})" if is_plain else name
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
            words = [each.target.id + "=" * bool(each.value) for each in fields]
            if ast.unparse(node.bases) in ("BaseModel", "_Table"):
                words = [f"*{word}" for word in words]
            yield f"{owner}{node.name}({' '.join(words)})" if fields else f"{owner}{node.name}"
            yield from _offered(f"{owner}{node.name}.", node.body)


def names_in(folder):
    for path in sorted(folder.glob("reconciler/**/*.py")):
        if path.name != "__main__.py":
            module = ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
            yield module
            yield from _offered(f"{module}:", ast.parse(path.read_text()).body)


def test_the_list_is_the_releases(tmp_path):
    released.unpack(tmp_path)
    assert list(names_in(tmp_path)) == LISTED


def _problem(line):
    path, has_arguments, words = line.removesuffix(")").partition("(")
    module, _, attributes = path.partition(":")
    found = owner = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        owner, found = found, getattr(found, attribute)
    if not has_arguments or isinstance(found, EnumType):
        return None
    signature = inspect.signature(found)
    is_method = inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, attribute))
    first = [None] * is_method
    names = {word.strip("*="): word for word in words.split()}
    positional = [name for name, word in names.items() if not word.startswith("*")]
    keywords = [name for name in names if name not in positional]
    signature.bind(*first, **dict.fromkeys(names))
    signature.bind(*first, **{name: None for name, word in names.items() if not word.endswith("=")})
    bound = signature.bind(*first, *positional, **dict.fromkeys(keywords)).arguments
    return next((f"{name} has moved" for name in positional if bound.get(name, name) != name), None)


@pytest.mark.parametrize(
    "package", sorted({line.split(":")[0].partition(".")[2].split(".")[0] for line in LISTED})
)
def test_each_name_imports_and_takes_its_old_arguments(package):
    problems = {}
    for line in LISTED:
        if line.split(":")[0].partition(".")[2].split(".")[0] == package and not line.startswith(REMOVED):
            try:
                problems[line] = _problem(line)
            except (ImportError, AttributeError, TypeError) as error:
                problems[line] = error
    assert {line: problem for line, problem in problems.items() if problem} == {}


def test_a_module_that_only_moved_is_the_same_module():
    for old, new in aliases.MODULES.items():
        assert importlib.import_module(f"reconciler.{old}") is importlib.import_module(f"reconciler.{new}")


def test_foreign_mounts_keep_their_released_name():
    from reconciler import model
    from reconciler.core import nodes
    from reconciler.core.model import Injection

    mounted = frozenset({nodes.CONTROL})
    current = Injection(foreign_mounts=mounted)
    assert current.strangers == mounted and isinstance(current, model.Injection)
    replaced = [kind()._replace(strangers=mounted) for kind in (model.Injection, Injection)]
    for old in (model.Injection(strangers=mounted), *replaced):
        assert old == copy.deepcopy(old) == current
        assert old.strangers == old.foreign_mounts == mounted and old.has_mounts


def test_every_form_of_import_works_first():
    program = """
import reconciler.watch.pacing
from reconciler.nvidia import ids
from reconciler import errors, daemon
from reconciler.output.report import build
assert reconciler.watch.pacing.Backoff and ids.split and errors.reason and daemon.Daemon and build
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_commands_load_no_adapter():
    program = """
import sys, reconciler.daemon.process, reconciler.commands.once, reconciler.commands.doctor
sys.exit(any(name.startswith("reconciler.released") for name in sys.modules))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
