"""The documents, and the man page and shell completion that come from the command line's parser."""

import gzip
import inspect
import shutil
import time
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from builder.project import CHECKOUT, NAME, SUMMARY
from reconciler import __version__
from reconciler.cli import cli

# Shipped beside docs/ at their paths in the repository, so that the manual's links work.
DOCUMENTS = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "config/reconciler.toml",
    f"deploy/helm/{NAME}/values.yaml",
)
FILES = {
    f"/etc/{NAME}/reconciler.toml": "The config. Every key is optional.",
    f"/var/lib/{NAME}": "The incident history.",
    f"/usr/share/doc/{NAME}": "The manual.",
}


def write(share: Path, zsh_folder: str, date: int) -> None:
    """Fills a folder such as /usr/share."""
    doc = share / "doc" / NAME
    for folder in ("docs", "deploy/monitoring"):
        shutil.copytree(CHECKOUT / folder, doc / folder)
    for name in DOCUMENTS:
        (doc / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, doc / name)

    files = {"man/man1/reconciler.1.gz": gzip.compress(man_page(date).encode(), mtime=0)}
    for path, shell in {
        "bash-completion/completions/reconciler": BashComplete,
        "fish/vendor_completions.d/reconciler.fish": FishComplete,
        f"zsh/{zsh_folder}/_reconciler": ZshComplete,
    }.items():
        files[path] = shell(cli, {}, "reconciler", "_RECONCILER_COMPLETE").source().encode()
    for path, content in files.items():
        (share / path).parent.mkdir(parents=True, exist_ok=True)
        (share / path).write_bytes(content)


def man_page(date: int) -> str:
    top = click.Context(cli, info_name="reconciler", **cli.context_settings)
    day = time.strftime("%Y-%m-%d", time.gmtime(date))
    lines = [f'.TH RECONCILER 1 {day} "{NAME} {__version__}"', ".nh", ".ad l"]
    lines += [".SH NAME", rf"reconciler \- {SUMMARY[0].lower()}{SUMMARY[1:]}"]
    lines += [
        ".SH SYNOPSIS",
        _usage(top),
        ".SH DESCRIPTION",
        *_paragraphs(cli.help),
        *_paragraphs(cli.epilog),
    ]
    lines += [".SH OPTIONS", *_options(top), ".SH COMMANDS"]
    for name, command in sorted(cli.commands.items()):
        if not command.hidden:
            context = click.Context(command, top, name)
            lines += [f".SS {_escape(name)}", _usage(context), *_paragraphs(command.help)]
            lines += [*_options(context), *_paragraphs(command.epilog)]
    lines += [".SH FILES", *(_item(path, text) for path, text in FILES.items())]
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    for plain, roff in {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga"}.items():
        text = text.replace(plain, roff)
    # A line that starts with a dot would be a request.
    return "\n".join(rf"\&{line}" if line.startswith(".") else line for line in text.splitlines())


def _usage(context: click.Context) -> str:
    arguments = " ".join(context.command.collect_usage_pieces(context))
    return rf"\fB{_escape(context.command_path)}\fR {_escape(arguments)}"


def _paragraphs(text: str | None) -> list[str]:
    lines = []
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        # click's mark for lines that must stay as they are.
        kept = paragraph.removeprefix("\b\n")
        lines += [".PP", _escape(paragraph)] if kept == paragraph else [".PP", ".nf", _escape(kept), ".fi"]
    return lines


def _options(context: click.Context) -> list[str]:
    records = (parameter.get_help_record(context) for parameter in context.command.get_params(context))
    return [_item(*record) for record in records if record]


def _item(term: str, text: str) -> str:
    return f".TP\n\\fB{_escape(term)}\\fR\n{_escape(text)}"
