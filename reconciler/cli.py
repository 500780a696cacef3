"""The command line. Each command imports what it needs, so that `--help` and completion stay quick."""

import gc
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn, TypeVar

import click

from reconciler import __version__
from reconciler.base.errors import ReconcilerError, reason
from reconciler.base.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel

    from reconciler.config import Config
    from reconciler.output.report import Report
    from reconciler.reconcile.engine import Engine

T = TypeVar("T")

CANNOT_TELL = 2

config_option = click.option(
    "--config",
    "config_path",
    metavar="FILE",
    type=click.Path(readable=False),
    # The path comes first, because click would break it at a hyphen.
    help="/etc/gpu-cgroup-reconciler/reconciler.toml is the default config file, if it exists.",
)
dry_run_option = click.option("--dry-run", is_flag=True, help="Report problems, but do not repair them.")


def output_option(*more: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    choices = click.Choice(["table", "json", *more], case_sensitive=False)
    return click.option(
        "--output", "-o", type=choices, default="table", show_default=True, help="The output format."
    )


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "reconciler once --dry-run   check this node without changing anything",
        "reconciler explain trainer  see why a container lost its GPU",
        "reconciler once             restore GPU access",
        "reconciler history          see what happened, and what to restart",
    )
    + "\n\nExit status: 0 if no container is missing a GPU, 1 if at least one is, and 2 if the check was "
    "incomplete or the usage or config is wrong.",
)
@click.version_option(__version__, message="gpu-cgroup-reconciler %(version)s")
def cli() -> None:
    """Restore running containers' access to their NVIDIA GPUs.

    This fixes "Failed to initialize NVML: Unknown Error" without restarting the container. The usual causes
    are `systemctl daemon-reload`, a kubelet CPU update and `docker update`.
    """


def _fit(line: str, *, err: bool = True, indent: int = 2) -> str:
    """Wraps a line for a terminal. One that is indented is a command or a listing, and stays as it is."""
    descriptor = 2 if err else 1
    if line.startswith(" ") or not os.isatty(descriptor):
        return line
    from reconciler.output.wrapping import wrap

    return wrap(line, os.get_terminal_size(descriptor).columns or 80, indent=indent)


def _say(text: str) -> None:
    for line in text.split("\n"):
        click.echo(_fit(line, err=False, indent=0))


def _warn(kind: str, message: str) -> None:
    click.echo(_fit(f"{kind}: {printable(message)}"), err=True)


def _load(path: str | None, *, dry_run: bool = False) -> "Config":
    from reconciler import config

    loaded = config.load(path)
    return loaded.model_copy(update={"dry_run": True}) if dry_run else loaded


def _start(
    path: str | None, *, dry_run: bool = False, quiet: bool = False, is_daemon: bool = False
) -> "Config":
    from reconciler.output import logs

    config = _load(path, dry_run=dry_run)
    if os.geteuid() != 0:
        raise ReconcilerError(
            "this command needs root (CAP_SYS_ADMIN) to read device filters and containers' bundles",
            "Run the command with sudo.",
        )
    # The report repeats what the log would say, so only errors are logged.
    level = "error" if quiet and config.log_level != "debug" else config.log_level
    logs.configure(config.model_copy(update={"log_level": level}), str if is_daemon else _fit)
    return config


def _with_engine(config: "Config", work: Callable[["Engine"], Awaitable[T]], *, record: bool = False) -> T:
    import asyncio

    from reconciler.output import logs
    from reconciler.output.report import with_flags
    from reconciler.reconcile.engine import Engine

    async def run() -> T:
        engine = Engine(config, records_dry_runs=record)
        try:
            return await work(engine)
        finally:
            await engine.close()

    try:
        return asyncio.run(run())
    except ReconcilerError as error:
        error.hint = with_flags(error.hint, config)
        raise
    finally:
        logs.flush()  # so that log lines come before the report


@contextmanager
def _writing() -> Iterator[None]:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # otherwise a closed pipe would exit 1, which means drift
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        # Python would flush stdout again at exit, fail again, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        hint = "Check the file or the disk that the output goes to."
        raise ReconcilerError(f"cannot write the output: {reason(error)}", hint) from error


def _show_json(report: "BaseModel", omit: set[str] | None = None) -> None:
    with _writing():
        click.echo(json.dumps(report.model_dump(exclude=omit), indent=2))


def _show_pass(report: "Report", output: str, layout: str, config: "Config", name: str | None = None) -> int:
    """Prints a report. `layout` names the function in `output.table` that prints it as a table."""
    if output == "json":
        has = {"node": bool(report.node), "incidents": report.incidents is not None}
        _show_json(report, omit={field for field in has if not has[field]})
    else:
        from reconciler.output import risk, table

        with _writing():
            getattr(table, layout)(report, risk.of_command(config, name))
    return report.exit_status


@cli.command(epilog=examples("reconciler run", "reconciler run --dry-run --config ./reconciler.toml"))
@config_option
@dry_run_option
def run(config_path: str | None, dry_run: bool) -> NoReturn:
    """Run the daemon that repairs and prevents GPU loss.

    The daemon watches every container and serves metrics. Send SIGHUP to reload the config.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon has installed its own handler
    from reconciler.daemon.process import serve

    serve(_start(config_path, dry_run=dry_run, is_daemon=True), lambda: _load(config_path, dry_run=dry_run))


@cli.command(
    epilog=examples(
        "reconciler once --dry-run",
        "reconciler once --dry-run --output json | jq '.containers[].state'",
        "reconciler once",
        "reconciler once trainer --no-dry-run",
        "reconciler once trainer --trust-mounts",
        "reconciler once --all --trust-mounts",
    )
)
@click.argument("names", nargs=-1, metavar="[NAME]...")
@config_option
@dry_run_option
@click.option("--no-dry-run", is_flag=True, help="Repair even if the config sets dry_run.")
@click.option(
    "--trust-mounts",
    is_flag=True,
    help="Confirm that the named containers could open the devices that are reported as unproven.",
)
@click.option(
    "--all",
    "is_for_all",
    is_flag=True,
    help="With --trust-mounts: every container that has unproven devices.",
)
@click.option(
    "--record",
    is_flag=True,
    help="In a dry run, still record each container's devices, so that a later repair can use them.",
)
@output_option("prometheus", "npd")
def once(
    config_path: str | None,
    dry_run: bool,
    output: str,
    names: tuple[str, ...],
    no_dry_run: bool,
    trust_mounts: bool,
    record: bool,
    is_for_all: bool,
) -> int:
    """Check and repair all containers, or only the named ones."""
    if trust_mounts and not (names or is_for_all):
        raise click.UsageError(
            "--trust-mounts needs the NAME of each container that you vouch for, or --all."
        )
    if is_for_all and (names or not trust_mounts):
        raise click.UsageError("--all goes with --trust-mounts, in place of the names.")
    if dry_run and no_dry_run:
        raise click.UsageError("--dry-run and --no-dry-run contradict each other. Give one of them.")
    if names and output == "prometheus":
        raise click.UsageError("--output prometheus describes the whole node. Leave out the names.")
    gc.disable()  # one pass leaves little garbage, and collecting it takes a tenth of the run time
    from reconciler.commands.once import once
    from reconciler.output import npd

    async def work(engine: "Engine") -> tuple["Report", str]:
        result = await once(engine, names, trust_mounts=trust_mounts)
        if output == "prometheus":
            from reconciler.output import metrics, snapshot

            return result, metrics.as_textfile(snapshot.Snapshot.of(engine.host, engine.registry.states()))
        return result, npd.line(result) + "\n" if output == "npd" else ""

    try:
        config = _start(config_path, dry_run=dry_run, quiet=dry_run or output == "npd")
        config = config.model_copy(update={"dry_run": False}) if no_dry_run else config
        result, text = _with_engine(config, work, record=record)
    except Exception as error:
        # A monitoring agent reads only the output, and would treat empty output as healthy.
        if output == "npd":
            click.echo(npd.fit(f"cannot tell: {reason(error)}"))
        elif output == "prometheus":
            from reconciler.output import metrics

            click.echo(metrics.as_textfile(None), nl=False)
        raise
    gc.freeze()  # skips the garbage collection at exit
    if not text:
        return _show_pass(result, output, "audit", config)
    with _writing():
        click.echo(text.encode(), nl=False)
    return result.exit_status


@cli.command(
    epilog=examples(
        "reconciler release trainer nvidia1",
        "reconciler release ml/bert-0",
        "reconciler release trainer nvidia1 --undo",
    )
)
@click.argument("target", metavar="NAME")
@click.argument("gpus", nargs=-1, metavar="[GPU]...")
@click.option("--undo", is_flag=True, help="Keep these GPUs again, and restore them.")
@config_option
@output_option()
def release(target: str, gpus: tuple[str, ...], undo: bool, config_path: str | None, output: str) -> int:
    """Stop keeping some of a container's GPUs, or all of them.

    A GPU is a UUID, a PCI address or nvidiaN. The reconciler takes back its own grants of it, and adds no
    denial. The release lasts for this run of the container.
    """
    from reconciler.commands.release import release

    config = _start(config_path, quiet=True)
    report, lines, status = _with_engine(
        config, lambda engine: release(engine, target, gpus, undo=undo), record=True
    )
    if output == "json":
        _show_pass(report, output, "audit", config)
    else:
        with _writing():
            for line in lines:
                click.echo(_fit(printable(line), err=False))
    if config.dry_run:
        _warn("note", "the config sets dry_run = true, so only the container's record was changed")
    return status


@cli.command(
    epilog=examples("reconciler explain trainer", "reconciler explain 3f9c", "reconciler explain ml/bert-0")
)
@click.argument("target", metavar="NAME|ID|PID|NAMESPACE/POD")
@config_option
@output_option()
def explain(target: str, config_path: str | None, output: str) -> int:
    """Show a container's devices, access and recent incidents."""
    from reconciler.commands.explain import explain

    config = _start(config_path, dry_run=True, quiet=True)
    report = _with_engine(config, lambda engine: explain(engine, target))
    return _show_pass(report, output, "explanation", config, target)


@cli.command(
    epilog=examples(
        "reconciler history --since 2h",
        "reconciler history ml/bert-0 --since yesterday",
        'reconciler history --since "yesterday 22:00" --until 06:00 --summary',
        "reconciler history --output json | jq '.incidents[].processes'",
    )
)
@click.argument("target", metavar="[NAME|ID|NAMESPACE/POD]", required=False)
@click.option("--since", "-S", metavar="TIME", help='As for journalctl: "2026-03-14 09:30", 2h, today.')
@click.option("--until", "-U", metavar="TIME", help="Leave out the losses that began later.")
@click.option("--summary", "only_summary", is_flag=True, help="Show only the sums by trigger and container.")
@config_option
@output_option()
def history(
    target: str | None,
    since: str | None,
    until: str | None,
    only_summary: bool,
    config_path: str | None,
    output: str,
) -> int:
    """List past GPU losses, their causes and affected processes."""
    import time

    from reconciler.base.timespec import parse_window
    from reconciler.commands.history import history

    window = parse_window(since, until, time.time())
    report, notes = history(_load(config_path), target, *window)
    for note in notes:
        _warn("note", note)
    if output == "json":
        _show_json(report, omit={"incidents"} if only_summary else None)
    else:
        from reconciler.output import incident_table

        with _writing():
            incident_table.history(report, only_summary=only_summary)
    return 0


@cli.command(epilog=examples("reconciler status", "reconciler status --output json | jq .totals"))
@config_option
@output_option()
def status(config_path: str | None, output: str) -> int:
    """Show the running daemon's report."""
    import asyncio

    from reconciler.commands.status import status

    report = asyncio.run(status(_load(config_path)))
    if output == "json":
        _show_json(report)
    else:
        from reconciler.output import table

        with _writing():
            table.status(report)
    return report.exit_status


@cli.command(epilog=examples("reconciler doctor", "reconciler doctor --output json"))
@config_option
@output_option()
def doctor(config_path: str | None, output: str) -> int:
    """Diagnose this node, including faults with similar symptoms."""
    from reconciler.commands.doctor import doctor

    config = _start(config_path, dry_run=True, quiet=True)
    return _show_pass(_with_engine(config, doctor), output, "diagnosis", config)


@cli.command(epilog=examples("sudo reconciler selftest"))
@config_option
def selftest(config_path: str | None) -> int:
    """Test a real repair on a temporary cgroup. Needs no GPU."""
    import asyncio

    from reconciler.commands.selftest import selftest

    asyncio.run(selftest(_start(config_path, quiet=True), _say))
    return 0


@cli.command(epilog=examples("reconciler check-config --config ./reconciler.toml"))
@config_option
def check_config(config_path: str | None) -> int:
    """Validate a config file. Does not need root."""
    from reconciler.config import DEFAULT_PATH

    changed = _load(config_path).model_dump_json(exclude_defaults=True, indent=2)
    path = config_path or DEFAULT_PATH
    _say(f"{printable(path)} is valid." if os.path.exists(path) else f"There is no {path}.")
    click.echo("Every setting has its default." if changed == "{}" else f"The file sets {changed}")
    return 0


@cli.command(epilog=examples("sudo reconciler install-unit --enable"))
@config_option
@click.option(
    "--directory", default="/etc/systemd/system", show_default=True, help="Where to write the unit file."
)
@click.option("--enable", is_flag=True, help="Also enable the unit, without reloading systemd.")
def install_unit(config_path: str | None, directory: str, enable: bool) -> int:
    """Write the systemd unit for this installation."""
    from reconciler.commands import install_unit

    _load(config_path)
    _say(install_unit.install_and_advise(directory, config_path, enable=enable))
    return 0


@cli.command(epilog=examples("reconciler completion bash > /etc/bash_completion.d/reconciler"))
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@config_option
def completion(shell: str, config_path: str | None) -> int:
    """Print a shell's completion script."""
    from click.shell_completion import shell_complete

    return shell_complete(cli, {}, "reconciler", "_RECONCILER_COMPLETE", f"{shell}_source")


def _fail(message: str, hint: str) -> NoReturn:
    for line in message.split("\n"):
        _warn("error", line)
    if hint:
        _warn("hint", hint)
    sys.exit(CANNOT_TELL)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be unable to encode a name
    try:
        sys.exit(cli.main(prog_name="reconciler", standalone_mode=False))
    except click.ClickException as error:
        error.show(text := io.StringIO())
        click.echo("\n".join(map(_fit, text.getvalue().splitlines())), err=True)
        sys.exit(CANNOT_TELL)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
    except ReconcilerError as error:
        _fail(str(error), error.hint)
    except Exception as error:  # Python would exit 1, which means drift
        if os.environ.get("RECONCILER_TRACEBACK"):
            traceback.print_exc()
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        _fail(
            f"unexpected {type(cause).__name__}: {reason(cause)}",
            "Containers are not harmed. Run the command again with RECONCILER_TRACEBACK=1, and report the "
            "output.",
        )
