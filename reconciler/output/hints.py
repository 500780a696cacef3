"""Adds the flags that this config requires to the commands that a hint suggests."""

import re
import shlex

from reconciler.config import Config

_COMMAND = re.compile(
    r"`reconciler (once|release|explain|doctor|selftest|history|status|check-config)\b([^`]*)`"
)


def with_flags(hint: str, config: Config, name: str | None = None) -> str:
    """Adds --config, and adds --no-dry-run to a repair if the config sets `dry_run`.

    With a `name`, a suggested `reconciler once` is limited to that container.
    """
    path, overridden = config.origin.path, []

    def fit(match: re.Match[str]) -> str:
        words = [f"reconciler {match[1]}{match[2]}"]
        if name and match[1] == "once" and not match[2]:
            words.append(shlex.quote(name))
        if match[1] == "once" and config.origin.sets_dry_run and "dry-run" not in match[2]:
            overridden.append(match)
            words.append("--no-dry-run")
        if path and "--config" not in match[2]:
            words.append(f"--config {shlex.quote(path)}")
        return f"`{' '.join(words)}`"

    hint = _COMMAND.sub(fit, hint)
    return (
        f"{hint} The config sets dry_run = true, so nothing is repaired without --no-dry-run."
        if overridden
        else hint
    )
