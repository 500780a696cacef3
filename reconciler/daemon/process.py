"""The process around the keeper: signals, systemd's watchdog, and the HTTP routes."""

import asyncio
import gc
import logging
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import NoReturn

from reconciler import __version__
from reconciler.base.errors import ReconcilerError
from reconciler.cgroup import hierarchy
from reconciler.config import Config
from reconciler.daemon import http
from reconciler.daemon.keeper import Keeper
from reconciler.output import logs
from reconciler.output.metrics import DaemonMetrics
from reconciler.systemd.notify import notify, watchdog_seconds

log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, config: Config, reload: Callable[[], Config]) -> None:
        self._config = config
        self._reload = reload
        self._counts = Counter[str]()
        self._metrics = DaemonMetrics(self._counts, lambda: (self._keeper.engine, self._keeper.swept_at))
        self._keeper = Keeper(config, self._counts, self._metrics.observe_repair)
        self._signals: asyncio.Queue[signal.Signals] = asyncio.Queue()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)
        mode = hierarchy.mode(self._keeper.host.hierarchies)
        log.info("gpu-cgroup-reconciler %s starts on cgroup %s", __version__, mode, extra=self._settings())
        # A task that dies takes the process with it: the kernel holds the state, and systemd starts us again.
        async with asyncio.TaskGroup() as tasks:
            keeping = tasks.create_task(self._keeper.run())
            serving = tasks.create_task(self._serve())
            reporting = tasks.create_task(self._report_to_systemd())
            while await self._signals.get() == signal.SIGHUP:
                old, keeper = self._config, self._keeper
                self._apply_new_config()
                if self._keeper is not keeper:
                    keeping.cancel()
                    keeping = tasks.create_task(self._keeper.run())
                if self._config.listen != old.listen:
                    serving.cancel()
                    serving = tasks.create_task(self._serve())
            notify("STOPPING=1")
            for task in (keeping, serving, reporting):
                task.cancel()
        log.info("stopped; repairs and systemd entries stay in place")

    def _settings(self) -> dict[str, object]:
        return self._config.model_dump(include={"dry_run", "prevent", "grant"})

    def _apply_new_config(self) -> None:
        try:
            config = self._reload()
            if (config.paths, config.source_timeout) == (self._config.paths, self._config.source_timeout):
                self._keeper.reconfigure(config)
            else:
                old = self._keeper
                self._keeper = Keeper(config, self._counts, self._metrics.observe_repair)
                self._keeper.swept_at, self._keeper.ready = old.swept_at, old.ready
        except ReconcilerError as error:
            self._counts["reloads refused"] += 1
            log.error(
                "the new config is refused, and the old one stays: %s", error, extra={"hint": error.hint}
            )
            return
        self._config = config
        self._counts["reloads"] += 1
        logs.configure(config)
        log.info("the config is reloaded", extra=self._settings())

    def _is_healthy(self) -> bool:
        allowed = 3 * self._config.sweep_interval + 4 * self._config.source_timeout + 60
        return time.monotonic() - self._keeper.alive_at < allowed

    async def _report_to_systemd(self) -> NoReturn:
        await self._keeper.ready.wait()
        # What start-up made stays for good, and a collection over it would stall a repair.
        gc.collect()
        gc.freeze()
        notify("READY=1")
        log.info("ready")
        period = watchdog_seconds()
        while True:
            if self._is_healthy():
                notify("WATCHDOG=1")
            await asyncio.sleep(period / 4 if period else 3600)

    async def _serve(self) -> None:
        if address := self._config.address:
            await http.serve(address, self._answer)

    async def _answer(self, path: str) -> http.Response:
        if path == "/metrics":
            return http.Response(200, await self._metrics.render(), DaemonMetrics.CONTENT_TYPE)
        if path == "/healthz":
            return http.Response(200, b"ok\n") if self._is_healthy() else http.Response(503, b"stalled\n")
        if path == "/readyz":
            return (
                http.Response(200, b"ok\n")
                if self._keeper.ready.is_set()
                else http.Response(503, b"starting\n")
            )
        return http.Response(404, b"try /metrics, /healthz or /readyz\n")
