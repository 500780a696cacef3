"""Runs a command on a terminal of 80 columns."""

import os
import pty
import select
import subprocess
import termios
from contextlib import suppress

from .crashes import assert_no_crash
from .waiting import PATIENCE

WIDTH = 80


def on_terminal(command, watch=lambda written: None):
    """Returns all that it wrote to stdout and stderr. `watch` sees that grow."""
    leader, follower = pty.openpty()
    termios.tcsetwinsize(follower, (24, WIDTH))
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "NO_COLOR": "1", "PYTHONUTF8": "1"}
    written = b""
    with subprocess.Popen(command, stdin=follower, stdout=follower, stderr=follower, env=env) as process:
        os.close(follower)
        try:
            with suppress(OSError):  # EIO, once the command has ended
                while select.select([leader], [], [], PATIENCE)[0] and (chunk := os.read(leader, 65536)):
                    written += chunk
                    watch(written.decode(errors="replace"))
        finally:
            process.kill()
            os.close(leader)
    assert_no_crash(written.decode())
    return written.decode()


def as_seen(written):
    """The text that is left, after each carriage return has let a line be written over."""
    lines = []
    for line in written.split("\r\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return "\n".join(lines)
