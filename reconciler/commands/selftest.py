"""`reconciler selftest`: runs the real daemon code on a temporary cgroup, and asks the kernel for the result.

Only the driver's procfs files are fake. The daemon code sees no other cgroup.
"""

import asyncio
import errno
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from reconciler.base.errors import ReconcilerError, reason
from reconciler.cgroup import bpf, probe
from reconciler.cgroup.directory import Directory, Hierarchy, detect_hierarchies
from reconciler.cgroup.program import DENY_ALL
from reconciler.config import CgroupRule, Config, Paths
from reconciler.core.devices import CHAR, Request
from reconciler.daemon.controller import Controller
from reconciler.daemon.incidents import StallDetector

WAIT = 10.0

_OWN_DEVICES = (Request(CHAR, 195, 0), Request(CHAR, 195, 255))
_OTHER_GPU = Request(CHAR, 195, 1)


async def selftest(config: Config, say: Callable[[str], None]) -> None:
    for each in detect_hierarchies(config.paths.cgroup):
        try:
            with _temporary_cgroup(each) as top, tempfile.TemporaryDirectory() as folder:
                await _exercise(each.version, top, _make_driver(Path(folder)), say)
        except OSError as error:
            raise ReconcilerError(
                f"the self-test failed on cgroup v{each.version}: {reason(error)}",
                "The self-test needs CAP_SYS_ADMIN, CAP_MKNOD and writable cgroups. Run "
                "`reconciler doctor` for details.",
            ) from error
    say("The self-test passed, and its cgroups are removed.")


async def _exercise(version: int, top: str, root: str, say: Callable[[str], None]) -> None:
    def check(claim: str, holds: bool) -> None:
        say(f"cgroup v{version}  {'ok    ' if holds else 'FAILED'}  {claim}")
        if not holds:
            raise ReconcilerError(
                f"the self-test failed on cgroup v{version}", "Run `reconciler doctor` for the cause."
            )

    paths = Paths(root=root, proc=f"{root}/proc", cgroup=top)
    config = Config(paths=paths, cgroups=(CgroupRule(match="/job", gpus=("nvidia0",)),), sweep_interval=3600)
    controller = Controller(config, StallDetector())
    running = asyncio.create_task(controller.run())
    try:
        with closing(Directory.open("/job", f"{top}/job")) as job:
            async with asyncio.timeout(WAIT):
                await controller.ready.wait()
            check("a temporary cgroup can open its GPU", not probe.denied(job, _OWN_DEVICES))
            # The daemon code runs on this thread, so it cannot repair before the next check sees the loss.
            _deny_devices(version, job, f"{top}/job")
            check(
                "rewriting the device rules takes the GPU away",
                probe.denied(job, _OWN_DEVICES) == set(_OWN_DEVICES),
            )
            check("the reconciler detects the loss", await _sees_loss(controller))
            denied = probe.denied(job, (*_OWN_DEVICES, _OTHER_GPU))
            check("the repair brings the GPU back", denied.isdisjoint(_OWN_DEVICES))
            check("another GPU is still denied", _OTHER_GPU in denied)
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


async def _sees_loss(controller: Controller) -> bool:
    deadline = time.monotonic() + WAIT
    while time.monotonic() < deadline:
        if any(state.check.losses for state in controller.engine.registry.states()):
            return True
        await asyncio.sleep(0.01)
    return False


def _deny_devices(version: int, job: Directory, path: str) -> None:
    """Denies the devices in the way that systemd does on a reload."""
    if version == 1:
        job.write("devices.deny", "a")
        job.write("devices.allow", "c 1:3 rwm")
        return
    with ExitStack() as stack:
        cgroup = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, cgroup)
        bpf.attach(cgroup, stack.enter_context(bpf.loaded(DENY_ALL, "")))


def _make_driver(root: Path) -> str:
    for minor in (0, 1):
        folder = root / f"proc/driver/nvidia/gpus/0000:0{minor}:00.0"
        folder.mkdir(parents=True)
        (folder / "information").write_text(f"Device Minor: {minor}\n")
    (root / "proc/devices").write_text("Character devices:\n195 nvidia\n")
    return str(root)


@contextmanager
def _temporary_cgroup(within: Hierarchy) -> Iterator[str]:
    top = within.directory(f"/gpu-cgroup-selftest-{os.getpid()}-{os.urandom(3).hex()}")
    with ExitStack() as stack:
        for path in (top, f"{top}/job"):
            os.mkdir(path)
            stack.callback(_remove, path)
        yield top


def _remove(path: str) -> None:
    for retries_left in range(50, -1, -1):
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno != errno.EBUSY or not retries_left:
                raise
            time.sleep(0.02)  # the probe process still counts as a member of the cgroup
        else:
            return
