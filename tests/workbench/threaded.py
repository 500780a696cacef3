"""The daemon's controller in a thread of the test's own process, which starts in a hundredth of the time."""

import asyncio
import json
import threading

from reconciler import config
from reconciler.daemon.controller import Controller
from reconciler.daemon.incidents import StallDetector
from reconciler.output import report

from .bench import Report


class ThreadedDaemon:
    def __init__(self, bench):
        self._path = str(bench.config)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self._call(self._start())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _start(self):
        self._controller = Controller(config.load(self._path), StallDetector())
        self._task = asyncio.create_task(self._controller.run())
        await self._controller.ready.wait()

    def reload(self):
        async def reload():
            self._controller.apply(config.Settings.of(config.load(self._path)))

        self._call(reload())

    def report(self):
        async def build():
            assert not self._task.done(), self._task.exception()
            return report.from_snapshot(self._controller.snapshot())

        result = self._call(build())
        return Report(json.loads(result.model_dump_json()), result.exit_status)

    def is_idle(self):
        """Whether it has handled every event so far, and has no verdict pending."""

        async def ask():
            await asyncio.sleep(0.002)
            engine, scheduler = self._controller.engine, self._controller._scheduler
            results = [state.check for state in engine.registry.states()]
            is_busy = scheduler._queue._queued or scheduler._queue._running
            is_held = any(pacing.was_written for pacing in scheduler._pacings.values())
            return not (is_busy or is_held or any(result.unfinished for result in results))

        return self._call(ask())

    def stop(self):
        async def stop():
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

        self._call(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
