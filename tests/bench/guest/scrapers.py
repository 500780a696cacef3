"""A crowd of clients for the daemon's /metrics. On SIGTERM it prints how many scrapes were answered.

    scrapers.py FAST SLOW SECONDS

A fast client scrapes again as soon as it has its answer. Half of the slow ones send their request a byte
at a time, and the other half never read the answer.
"""

import asyncio
import contextlib
import signal
import sys

from .client import ADDRESS

REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
DRIP, STALL = 0.1, 5


async def scrape(reader, writer):
    writer.write(REQUEST)
    return (await reader.read()).startswith(b"HTTP/1.1 200")


async def drip(reader, writer):
    for byte in REQUEST:
        writer.write(bytes([byte]))
        await writer.drain()
        await asyncio.sleep(DRIP)
    return (await reader.read()).startswith(b"HTTP/1.1 200")


async def stall(_reader, writer):
    writer.transport.pause_reading()
    writer.write(REQUEST)
    await asyncio.sleep(STALL)
    return False


async def main(fast, slow, seconds):
    answered, stop = 0, asyncio.Event()

    async def repeat(talk, delay):
        nonlocal answered
        await asyncio.sleep(delay)
        while True:
            with contextlib.suppress(ConnectionResetError, BrokenPipeError):
                reader, writer = await asyncio.open_connection(*ADDRESS)
                with contextlib.closing(writer):
                    was_answered = await talk(reader, writer)
                    answered += was_answered

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.call_later(seconds, stop.set)
    talks = [scrape] * fast + [drip, stall] * (slow // 2)
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(repeat(talk, place / len(talks))) for place, talk in enumerate(talks)]
        await asyncio.sleep(1)
        print("ready", flush=True)
        await stop.wait()
        for client in clients:
            client.cancel()
    print(answered)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
