"""An HTTP client for servers on this machine, whose answers have a limit. aiohttp is slow to import."""

from functools import cache

import aiohttp

from reconciler.base.errors import UnreadableError


def session(socket: str | None, limit: int) -> aiohttp.ClientSession:
    """It connects to that Unix socket, or else to each URL's host. The deadline is left to the caller."""
    return aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(socket) if socket else None,
        response_class=_limited_to(limit),
        timeout=aiohttp.ClientTimeout(),
    )


@cache
def _limited_to(limit: int) -> type[aiohttp.ClientResponse]:
    class LimitedResponse(aiohttp.ClientResponse):
        async def read(self) -> bytes:
            body = bytearray()
            async for chunk in self.content.iter_any():
                body += chunk
                if len(body) > limit:
                    raise UnreadableError(f"the response is larger than the limit of {limit >> 20} MiB")
            self._body = bytes(body)  # json() and text() take it from there
            return self._body

    return LimitedResponse
