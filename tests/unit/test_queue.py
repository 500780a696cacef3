"""The work queue, and the threads that blocking calls run in."""

import asyncio
import threading

from reconciler.base.threads import BlockingCalls
from reconciler.daemon.queue import Priority, WorkQueue


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def test_a_key_is_queued_once_at_its_highest_priority():
    async def run():
        done = []
        queue = WorkQueue(lambda key, _: done.append(key), None)
        for key, priority in ("a", 2), ("b", 1), ("c", 2), ("c", 0), ("b", 2), ("gone", 0):
            queue.add(key, Priority(priority))
        queue.forget("gone")
        await queue.run_all(["last"])
        return done

    assert asyncio.run(run()) == ["c", "b", "a", "last"]


def test_a_failure_is_retried_alone_and_ever_later():
    async def run():
        loop, tries, failures = asyncio.get_running_loop(), [], []

        async def later():
            raise KeyError("later")

        def work(key, _):
            tries.append((key, loop.time()))
            if key == "bad" and len(failures) == 0:
                raise ValueError("now")
            return later() if key == "bad" and len(failures) < 3 else None

        queue = WorkQueue(work, lambda key, error: failures.append((key, type(error))))
        await queue.run_all(["bad", "good"])
        await until(lambda: len(tries) == 5)
        assert "bad" not in queue._timers
        return tries, failures

    tries, failures = asyncio.run(run())
    assert [key for key, _ in tries].count("good") == 1
    assert failures == [("bad", ValueError), ("bad", KeyError), ("bad", KeyError)]
    times = [moment for key, moment in tries if key == "bad"]
    assert all(times[number + 1] - times[number] >= 0.049 * 2**number for number in range(3))


def test_a_key_that_hangs_is_not_started_twice_and_holds_up_no_other():
    async def run():
        started, release = [], asyncio.Event()

        def work(key, _):
            started.append(key)
            return release.wait() if key == "hung" else None

        queue = WorkQueue(work, None)
        queue.add("hung", Priority.NORMAL)
        await until(lambda: started)
        queue.add("hung", Priority.URGENT)
        await queue.run_all(["other"])
        assert started == ["hung", "other"]
        release.set()
        await until(lambda: len(started) == 3)
        queue.close()
        return started

    assert asyncio.run(run()) == ["hung", "other", "hung"]


def test_a_call_that_hangs_spares_the_others_and_is_not_made_twice():
    release, entered = threading.Event(), []

    def hang():
        entered.append(1)
        return release.wait(30)

    async def run():
        calls = BlockingCalls()
        first = await calls.run({"hung": hang, "bad": lambda: 1 / 0, "good": lambda: 1}, 0.5)
        second = await calls.run({"hung": hang}, 3600)
        return [type(result) for result in (*first.values(), *second.values())]

    try:
        assert asyncio.run(run()) == [TimeoutError, ZeroDivisionError, int, TimeoutError]
        assert len(entered) == 1
    finally:
        release.set()


def test_a_cancellation_that_comes_with_the_result_is_not_swallowed():
    async def run():
        has_returned = threading.Event()
        asking = asyncio.create_task(BlockingCalls().run({"key": has_returned.set}, 30))
        await asyncio.sleep(0)
        has_returned.wait(30)
        await asyncio.sleep(0)
        was_running = asking.cancel()
        await asyncio.wait([asking])
        return was_running, asking.cancelled()

    assert asyncio.run(run()) == (True, True)
