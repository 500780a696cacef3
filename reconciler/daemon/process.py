"""Starts, reloads and stops the daemon. It also answers HTTP requests and systemd's watchdog."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from aiohttp.web import BaseRequest, Response

from reconciler import __version__
from reconciler.base import counters
from reconciler.base.errors import ReconcilerError, reason
from reconciler.base.threads import BlockingCalls
from reconciler.base.waiting import Wakeup
from reconciler.cgroup.directory import cgroup_mode
from reconciler.config import Config, Settings
from reconciler.daemon import heap, port, refusals, server
from reconciler.daemon.controller import Controller
from reconciler.daemon.incidents import StallDetector
from reconciler.daemon.server import Page
from reconciler.output import logs, metrics, status
from reconciler.output.snapshot import DaemonFacts, Snapshot

STOP_TIME = 1.5
# A background thread releases the GIL to the event loop within this time. The default is 5 ms.
SWITCH_INTERVAL = 0.00005

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


def serve(config: Config, reload: Callable[[], Config]) -> NoReturn:
    """Runs the daemon as the whole of this process."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    heap.share_between_threads()
    metrics.prepare_counters()

    async def run() -> None:
        asyncio.get_running_loop().set_exception_handler(_log_loop_error)
        await Daemon(config, reload).run()

    asyncio.run(run())
    for number in (*_STOP_SIGNALS, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    logs.flush()
    os._exit(0)  # Python's own clean-up removes the deadline's handler, so a slow one would end in SIGALRM


def _log_loop_error(_loop: object, context: Mapping[str, Any]) -> None:
    """Logs an error from the event loop on one line.

    A failed future that a library abandoned is logged at debug level, because the library has already
    reported that failure.
    """
    level = (
        logging.DEBUG
        if "future" in context and not isinstance(context["future"], asyncio.Task)
        else logging.ERROR
    )
    cause = reason(context["exception"]) if "exception" in context else ""
    log.log(level, "%s", context["message"], extra={"error": cause})


def _set_deadline(*_: object) -> None:
    """Forces an exit after STOP_TIME. That is safe, because all state that repairs need is in the kernel."""
    if not signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.setitimer(signal.ITIMER_REAL, STOP_TIME)


class Daemon:
    def __init__(self, config: Config, reload: Callable[[], Config]) -> None:
        self._config = config
        self._reload = reload
        self._reading = BlockingCalls[str, Settings]()
        self._started_at = time.time()
        self._metrics = Page(lambda: metrics.prepare_page(self._snapshot(), self._controller.totals.scrape()))
        self._status = {is_full: Page(partial(self._prepare_status, is_full)) for is_full in (False, True)}
        self._stalls = StallDetector()
        self._controller = Controller(config, self._stalls)
        self._reload_due = Wakeup()

    async def run(self) -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGHUP, self._reload_due.set)
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
            # This runs even if the loop is blocked. asyncio still gets the signal, through its wakeup fd.
            signal.signal(number, _set_deadline)
        signal.signal(signal.SIGCONT, self._stalls.note_resumed)
        mode = cgroup_mode(self._controller.host.hierarchies)
        log.info("gpu-cgroup-reconciler %s starts on cgroup %s", __version__, mode, extra=self._settings())
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(self._work())
            await stop.wait()
            notify("STOPPING=1")
            working.cancel()
        log.info("stopped; repairs and systemd entries stay in place")

    async def _work(self) -> NoReturn:
        async with asyncio.TaskGroup() as self._tasks:
            self._controlling = self._tasks.create_task(self._controller.run())
            self._serving = self._tasks.create_task(self._serve(None))
            self._serving_root = self._tasks.create_task(self._serve_root())
            self._tasks.create_task(self._stalls.run())
            self._tasks.create_task(self._report_to_systemd())
            self._tasks.create_task(heap.keep_trimmed())
            while True:
                await self._reload_due.wait_at_most(None)
                await self._reload_config()

    async def _reload_config(self) -> None:
        """Every step that can fail comes first, so that a new config applies completely or not at all."""
        try:
            settings = await self._read_config()
            config, controller = settings.config, self._controller
            if config.paths != self._config.paths:
                controller = Controller(config, self._stalls)
            is_moving = (config.address, config.http) != (self._config.address, self._config.http)
            listener = await self._listen(config.address) if is_moving and config.address else None
        except Exception as error:
            counters.REFUSED_RELOADS.inc()
            hint = error.hint if isinstance(error, ReconcilerError) else ""
            log.error(
                "the new config is refused, and the old one stays: %s", reason(error), extra={"hint": hint}
            )
            return

        if is_moving:
            await _stop(self._serving)  # first, because the new config may show more to fewer clients
        self._config = config
        logs.configure(config)
        if controller is self._controller:
            controller.apply(settings)
            await controller.finish_writes()
        else:
            await _stop(self._controlling)
            controller.swept_at, controller.ready = self._controller.swept_at, self._controller.ready
            self._controller, self._controlling = controller, self._tasks.create_task(controller.run())
            await _stop(self._serving_root)
            self._serving_root = self._tasks.create_task(self._serve_root())
        if is_moving:
            self._serving = self._tasks.create_task(self._serve(listener))
        counters.RELOADS.inc()
        log.info("the config is reloaded", extra=self._settings())

    async def _read_config(self) -> Settings:
        seconds = max(self._config.source_timeout, 1)
        read = await self._reading.run_one("config", lambda: Settings.of(self._reload()), seconds)
        if isinstance(read, TimeoutError):
            raise ReconcilerError(
                "reading the config file timed out", "Check the disk that holds the file, and reload again."
            )
        if isinstance(read, Exception):
            raise read
        return read

    async def _listen(self, address: tuple[str, int]) -> socket.socket:
        """Listens on a new address. If that raises ReconcilerError, the old address is still served."""
        old = self._config.address
        if not old or not old[1] or old[1] != address[1]:
            return server.listen(address)
        await _stop(self._serving)  # our own listener may be holding the port
        try:
            return server.listen(address)
        except ReconcilerError:
            self._serving = self._tasks.create_task(self._serve(None))
            raise

    def _settings(self) -> dict[str, object]:
        return self._config.model_dump(include={"dry_run", "prevent", "grant"})

    def _is_healthy(self) -> bool:
        allowed = 3 * self._config.sweep_interval + 4 * self._config.source_timeout + 60
        return time.monotonic() - self._controller.alive_at < allowed

    async def _report_to_systemd(self) -> NoReturn:
        await self._controller.ready.wait()
        # Objects from start-up are never freed, and scanning them in a collection would stall a repair.
        gc.collect()
        gc.freeze()
        notify("READY=1")
        log.info("ready")
        period = watchdog_seconds()
        while True:
            if self._is_healthy():
                notify("WATCHDOG=1")
            await asyncio.sleep(period / 4 if period else 3600)

    async def _serve(self, listener: socket.socket | None) -> None:
        if address := self._config.address:
            await port.serve(listener or await server.listen_when_free(address), self._config, self._answer)

    async def _serve_root(self) -> None:
        """Serves the Unix socket, except on standby, when the active daemon needs it."""
        standby = self._controller.standby

        async def answer(request: BaseRequest) -> Response:
            return await self._answer(request.path, is_root=True)

        async with asyncio.TaskGroup() as tasks:
            while True:
                await standby.is_working.wait()
                directory, is_pod = self._config.paths.history, self._config.kubernetes.defer_to_host
                serving = tasks.create_task(server.serve_root(directory, answer, is_pod=is_pod))
                await standby.is_standing_by.wait()
                await _stop(serving)

    def _snapshot(self) -> Snapshot:
        controller = self._controller
        facts = DaemonFacts(
            self._started_at,
            controller.swept_at,
            controller.ready.is_set(),
            controller.refusals.obstacle,
            controller.recovery.obstacle,
        )
        return controller.snapshot()._replace(daemon=facts)

    def _prepare_status(self, is_full: bool) -> Callable[[], bytes]:
        snapshot = self._snapshot()
        return lambda: f"{status.from_snapshot(snapshot, is_full=is_full).model_dump_json()}\n".encode()

    async def _answer(self, path: str, *, is_root: bool = False) -> Response:
        """On the Unix socket, /status gives full details."""
        if path == "/status":
            page = self._status[is_root or self._config.public_status == "full"]
            return Response(body=await page.render(), content_type="application/json")
        if is_root and path.startswith(refusals.ROUTE) and not self._controller.refusals.obstacle:
            found = await refusals.answer(self._controller.engine, path)
            return Response(text=found.model_dump_json(), content_type="application/json")
        if path == "/metrics":
            return Response(body=await self._metrics.render(), headers={"Content-Type": metrics.CONTENT_TYPE})
        if path == "/healthz":
            return Response(text="ok\n") if self._is_healthy() else Response(status=503, text="stalled\n")
        if path == "/readyz":
            is_ready = self._controller.ready.is_set()
            return Response(text="ok\n") if is_ready else Response(status=503, text="starting\n")
        return Response(status=404, text="try /metrics, /status, /healthz or /readyz\n")


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def notify(state: str) -> None:
    """sd_notify(3)."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with (
            suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender,
        ):
            sender.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


def watchdog_seconds() -> float | None:
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    return int(microseconds) / 1e6 if microseconds.isdecimal() and int(microseconds) else None
