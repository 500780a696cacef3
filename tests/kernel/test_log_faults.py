"""A log that cannot be written costs lines, which are counted, and nothing else."""

import contextlib
import fcntl
import os
import re

import pytest

from tests.patches import faults
from tests.support.waiting import wait_until
from tests.trouble.checks import see_clean_exit, see_it_work
from tests.trouble.launch import launched

pytestmark = pytest.mark.kernel

DROPPED = "log_lines_dropped_total"


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(reading, False)
    with open(reading, "rb", 0) as reader, open(writing, "wb", 0) as writer:
        yield reader, writer


def fill(writer):
    """Through a second description of the pipe, so that the daemon's own still blocks."""
    other = os.open(f"/proc/self/fd/{writer.fileno()}", os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(other, b"\n")
    os.close(other)


def read_until(reader, words):
    """Returns the first line that has these words."""
    text = bytearray()

    def line():
        while chunk := reader.read(65536):
            text.extend(chunk)
        return next((each for each in text.decode().split("\n")[:-1] if words in each), None)

    return wait_until(line, f"a log line with {words!r}")


def test_lines_that_nobody_reads_are_dropped_counted_and_then_announced(v2, pipe):
    (reader, writer), flag = pipe, v2.root / "chatter"
    container = v2.gpu_container(0)
    with launched(v2, stderr=writer, patch=faults.chatter(flag)) as daemon:
        daemon.ready()
        fill(writer)
        see_it_work(daemon, container)
        flag.touch()
        wait_until(lambda: daemon.metric(DROPPED), "a line to be dropped")
        see_it_work(daemon, container)
        flag.unlink()
        wait_until(flag.with_suffix(".ended").exists, "the chatter to end")

        notice = read_until(reader, "log lines were dropped")
        assert f"{daemon.metric(DROPPED):.0f}" in re.findall(r"[0-9]+", notice)


def test_a_stderr_that_is_full_from_the_start_holds_up_neither_repairs_nor_sigterm(v2, pipe):
    _, writer = pipe
    container = v2.gpu_container(0)
    fill(writer)
    with launched(v2, stderr=writer) as daemon:
        see_it_work(daemon.ready(), container)
        see_clean_exit(daemon)


@pytest.mark.parametrize("fault", ["closed pipe", "full disk"])
def test_lines_that_cannot_be_written_are_counted(v2, pipe, fault):
    reader, writer = pipe
    container = v2.gpu_container(0)
    with (
        open("/dev/full", "wb") as full,
        launched(v2, stderr=writer if fault == "closed pipe" else full) as daemon,
    ):
        daemon.ready()
        reader.close()
        see_it_work(daemon, container)
        wait_until(lambda: daemon.metric(DROPPED), "a line to be counted as dropped")
        see_clean_exit(daemon)
