"""One HTTP GET on this machine, over a Unix socket or a port."""

import asyncio

from reconciler.base.errors import UnreadableError


async def get(socket: str | tuple[str, int], path: str, limit: int) -> tuple[int, bytes]:
    """The status and the body. Raises OSError or UnreadableError, and leaves the deadline to the caller."""
    import h11

    reader, writer = await (
        asyncio.open_unix_connection(socket) if isinstance(socket, str) else asyncio.open_connection(*socket)
    )
    try:
        connection = h11.Connection(h11.CLIENT)
        request = h11.Request(
            method="GET", target=path, headers=[("Host", "localhost"), ("Connection", "close")]
        )
        writer.write(connection.send(request) or b"")
        status, body = 0, bytearray()
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                connection.receive_data(await reader.read(65536))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                raise UnreadableError("the response is not plain HTTP")
            if len(body) > limit:
                raise UnreadableError(f"the response is larger than the limit of {limit >> 20} MiB")
        return status, bytes(body)
    except h11.ProtocolError as error:
        raise UnreadableError("the response is cut short, or is not HTTP") from error
    finally:
        writer.close()
