"""What the tables say about containers that are at risk."""

from reconciler.config import Config
from reconciler.output.report import with_flags

WHAT = "the next `systemctl daemon-reload` or container update can take GPUs away."

_PREVENTION_OFF = "The config sets prevent = false."
_KEEP_RUNNING = "Keep the daemon running, so that it repairs each loss."


def of_command(config: Config, name: str | None = None) -> str:
    """What to do after one pass. If that was no dry run, it has already protected what it could."""
    if not config.prevent:
        advice = f"{_PREVENTION_OFF} {_KEEP_RUNNING}"
    elif config.dry_run:
        advice = "Run `reconciler once` to prevent that where it can, and the daemon to repair the rest."
    else:
        advice = f"`reconciler explain NAME` says why. {_KEEP_RUNNING}"
    return with_flags(advice, config, name)


def of_daemon(*, dry_run: bool, prevent: bool) -> str:
    if dry_run:
        return f"End the daemon's dry run, so that it {'prevents or ' * prevent}repairs each loss."
    why = "`reconciler explain NAME` says why." if prevent else _PREVENTION_OFF
    return f"{why} {_KEEP_RUNNING}"
