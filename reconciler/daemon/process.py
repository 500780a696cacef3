"""Starts, reloads and stops the daemon. It also answers HTTP requests and systemd's watchdog."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from reconciler import __version__
from reconciler.base.errors import ReconcilerError, reason
from reconciler.base.threads import IMPORT_LOCK, BlockingCalls
from reconciler.cgroup import hierarchy
from reconciler.config import Config
from reconciler.daemon import http, rootsocket
from reconciler.daemon.keeper import Keeper
from reconciler.daemon.stalls import StallDetector
from reconciler.daemon.waiting import Wakeup
from reconciler.output import logs
from reconciler.output.metrics import MetricsPage
from reconciler.output.page import Page
from reconciler.sources.host import Settings
from reconciler.systemd.notify import notify, watchdog_seconds

STOP_TIME = 1.5
# A background thread releases the GIL to the event loop within this time. The default is 5 ms.
SWITCH_INTERVAL = 0.00005

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


def serve(config: Config, reload: Callable[[], Config]) -> None:
    """Runs the daemon as the whole of this process."""
    sys.setswitchinterval(SWITCH_INTERVAL)

    async def run() -> None:
        asyncio.get_running_loop().set_exception_handler(_log_loop_error)
        daemon = Daemon(config, reload)
        signal.signal(signal.SIGCONT, daemon.stalls.note_resumed)
        await daemon.run(on_stop_signal=_set_deadline)

    asyncio.run(run())
    for number in (*_STOP_SIGNALS, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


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
        self._counts = Counter[str]()
        self._metrics = MetricsPage(
            self._counts, lambda: (self._keeper.engine.snapshot(), self._keeper.swept_at)
        )
        self._started_at = time.time()
        self._status = {is_full: Page(partial(self._prepare_status, is_full)) for is_full in (False, True)}
        self.stalls = StallDetector()
        self._keeper = self._new_keeper(config)
        self._reload_due = Wakeup()

    def _new_keeper(self, config: Config) -> Keeper:
        metrics = self._metrics
        return Keeper(
            config, self._counts, metrics.observe_repair, on_outage=metrics.observe_outage, stalls=self.stalls
        )

    async def run(self, *, on_stop_signal: Callable[..., None] | None = None) -> None:
        """`on_stop_signal` is called from the signal handler, even if the event loop is blocked."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGHUP, self._reload_due.set)
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
            if on_stop_signal:
                signal.signal(number, on_stop_signal)  # asyncio still gets the signal, through its wakeup fd
        mode = hierarchy.mode(self._keeper.host.hierarchies)
        log.info("gpu-cgroup-reconciler %s starts on cgroup %s", __version__, mode, extra=self._settings())
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(self._work())
            await stop.wait()
            notify("STOPPING=1")
            working.cancel()
        log.info("stopped; repairs and systemd entries stay in place")

    async def _work(self) -> NoReturn:
        async with asyncio.TaskGroup() as self._tasks:
            self._keeping = self._tasks.create_task(self._keeper.run())
            self._serving = self._tasks.create_task(self._serve(None))
            self._serving_root = self._tasks.create_task(self._serve_root())
            self._tasks.create_task(self.stalls.run())
            self._tasks.create_task(self._report_to_systemd())
            while True:
                await self._reload_due.wait_at_most(None)
                await self._reload_config()

    async def _reload_config(self) -> None:
        """Every step that can fail comes first, so that a new config applies completely or not at all."""
        try:
            settings = await self._read_config()
            config, keeper = settings.config, self._keeper
            if config.paths != self._config.paths:
                keeper = self._new_keeper(config)
            is_moving = config.address != self._config.address
            listener = await self._listen(config.address) if is_moving and config.address else None
        except Exception as error:
            self._counts["reloads refused"] += 1
            hint = error.hint if isinstance(error, ReconcilerError) else ""
            log.error(
                "the new config is refused, and the old one stays: %s", reason(error), extra={"hint": hint}
            )
            return

        self._config = config
        logs.configure(config)
        if keeper is self._keeper:
            keeper.apply(settings)
            await keeper.finish_writes()
        else:
            await _stop(self._keeping)
            keeper.swept_at, keeper.ready = self._keeper.swept_at, self._keeper.ready
            self._keeper, self._keeping = keeper, self._tasks.create_task(keeper.run())
            await _stop(self._serving_root)
            self._serving_root = self._tasks.create_task(self._serve_root())
        if is_moving:
            await _stop(self._serving)
            self._serving = self._tasks.create_task(self._serve(listener))
        self._counts["reloads"] += 1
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
            return http.listen(address)
        await _stop(self._serving)  # our own listener may be holding the port
        try:
            return http.listen(address)
        except ReconcilerError:
            self._serving = self._tasks.create_task(self._serve(None))
            raise

    def _settings(self) -> dict[str, object]:
        return self._config.model_dump(include={"dry_run", "prevent", "grant"})

    def _is_healthy(self) -> bool:
        allowed = 3 * self._config.sweep_interval + 4 * self._config.source_timeout + 60
        return time.monotonic() - self._keeper.alive_at < allowed

    async def _report_to_systemd(self) -> NoReturn:
        await self._keeper.ready.wait()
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
        if listener:
            await http.serve_on(listener, self._answer)
        elif address := self._config.address:
            await http.serve(address, self._answer)

    async def _serve_root(self) -> None:
        """Serves the Unix socket, except on standby, when the active daemon needs it."""
        standby, answer = self._keeper.standby, partial(self._answer, is_root=True)
        async with asyncio.TaskGroup() as tasks:
            while True:
                await standby.is_working.wait()
                directory, is_pod = self._config.paths.history, self._config.kubernetes.defer_to_host
                serving = tasks.create_task(rootsocket.serve(directory, answer, is_pod=is_pod))
                await standby.is_standing_by.wait()
                await _stop(serving)

    def _prepare_status(self, is_full: bool) -> Callable[[], bytes]:
        keeper = self._keeper
        snapshot, times = keeper.engine.snapshot(), (self._started_at, keeper.swept_at, keeper.ready.is_set())

        def render() -> bytes:
            with IMPORT_LOCK:
                # Imported late to save memory on nodes that are never asked.
                from reconciler.output import status

            report = status.from_snapshot(snapshot, status.Times(*times), is_full=is_full)
            return f"{report.model_dump_json()}\n".encode()

        return render

    async def _answer(self, path: str, *, is_root: bool = False) -> http.Response:
        if path == "/status":
            page = self._status[is_root or self._config.public_status == "full"]
            return http.Response(200, await page.render(), "application/json")
        if path == "/metrics":
            return http.Response(200, await self._metrics.render(), MetricsPage.CONTENT_TYPE)
        if path == "/healthz":
            return http.Response(200, b"ok\n") if self._is_healthy() else http.Response(503, b"stalled\n")
        if path == "/readyz":
            is_ready = self._keeper.ready.is_set()
            return http.Response(200, b"ok\n") if is_ready else http.Response(503, b"starting\n")
        return http.Response(404, b"try /metrics, /status, /healthz or /readyz\n")


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
