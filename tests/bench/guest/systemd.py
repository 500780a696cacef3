"""Blocking calls to systemd: the ones that systemctl and runc make, without a process for each."""

import asyncio
import functools

from dbus_fast import BusType, Message, MessageType
from dbus_fast.aio import MessageBus

_NAME, _PATH = "org.freedesktop.systemd1", "/org/freedesktop/systemd1"
_loop = asyncio.new_event_loop()


@functools.cache
def _bus():
    async def connect():
        return await MessageBus(bus_type=BusType.SYSTEM).connect()

    return _loop.run_until_complete(connect())


def call(member, signature="", *body):
    call_each(member, signature, [list(body)])


def call_each(member, signature, bodies):
    """Sends them all before it waits for an answer."""
    _send([Message(_NAME, _PATH, f"{_NAME}.Manager", member, signature=signature, body=b) for b in bodies])


def _send(messages):
    bus = _bus()

    async def send():
        return await asyncio.gather(*map(bus.call, messages))

    replies = _loop.run_until_complete(send())
    for message, reply in zip(messages, replies, strict=True):
        if reply.message_type == MessageType.ERROR:
            raise RuntimeError(f"{message.member}: {reply.error_name} {reply.body}")
    return replies


def settle():
    """systemd answers first and rewrites cgroups after, but before it takes another request."""
    call("GetUnit", "s", "init.scope")


def listed(scope):
    """The paths in its DeviceAllow=."""
    path = f"{_PATH}/unit/{scope.replace('-', '_2d').replace('.', '_2e')}"
    body = [f"{_NAME}.Scope", "DeviceAllow"]
    message = Message(_NAME, path, "org.freedesktop.DBus.Properties", "Get", signature="ss", body=body)
    (reply,) = _send([message])
    return [path for path, _ in reply.body[0].value]
