"""Accepts connections within the limit on open files, and leaves some for the supervisor."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from aiohttp import web

from inferenceos.errors import Refused
from inferenceos.serving.faults import fault_log

_WANTED_FILES, _KEPT_FILES = 1024, 64
_MAX_HEADERS = 64
_ACCEPT_AGAIN_SECONDS = 0.05


class Limits(NamedTuple):
    """The most of each that may be open at once, given 1,024 files."""

    connections: int = 640
    requests: int = 512
    """Those with the key. They are fewer than the connections, so a newcomer always finds room."""
    keyless_requests: int = 32
    engine_connections: int = 192
    model_requests: int = 128
    """Those at the engine. They leave connections for the requests that must not wait."""

    @classmethod
    def of_this_process(cls) -> "Limits":
        share = (_allow_open_files() - _KEPT_FILES) / (_WANTED_FILES - _KEPT_FILES)
        return cls(*(max(1, int(most * min(1, share))) for most in cls()))


def _allow_open_files() -> int:
    """Raise a soft limit that is below what we want, as macOS's is, and return the limit."""
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (_WANTED_FILES if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < (allowed := min(hard, _WANTED_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    return allowed


class Connections(web.Server):
    """Makes room for a new connection by closing the quietest one that is not being served."""

    def __init__(
        self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], limits: Limits
    ) -> None:
        super().__init__(
            handle,
            handler_cancellation=True,  # A client that leaves closes the engine's connection too.
            auto_decompress=False,
            max_headers=_MAX_HEADERS,
            access_log=None,
            logger=fault_log,
        )
        self._limits = limits
        self._quietest_first: dict[object, asyncio.Transport] = {}
        self._served: set[object] = set()
        self._keyless: list[object] = []

    async def accept_from(self, listener: socket.socket) -> None:
        """Accept one at a time, since asyncio's own server takes a whole backlog at once."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
                if len(self._quietest_first) >= self._limits.connections:
                    self._close(next((c for c in self._quietest_first if c not in self._served), 0))
                await loop.connect_accepted_socket(self, accepted)
            except OSError:  # The client has gone, or the rest of the program has used the files.
                await asyncio.sleep(_ACCEPT_AGAIN_SECONDS)

    def heard_from(self, request: web.BaseRequest) -> None:
        if transport := self._quietest_first.pop(request.protocol, None):
            self._quietest_first[request.protocol] = transport

    @contextlib.contextmanager
    def serving(self, request: web.BaseRequest, limited: bool = True) -> Iterator[None]:
        """Keep the connection of a request that has shown a key and has arrived whole."""
        if limited and len(self._served) >= self._limits.requests:
            raise Refused(f"{self._limits.requests} requests are open already.", 503)
        self._served.add(request.protocol)
        try:
            yield
        finally:
            self._served.discard(request.protocol)
            self.heard_from(request)

    @contextlib.contextmanager
    def serving_keyless(self, request: web.BaseRequest) -> Iterator[None]:
        """The oldest gives way, or anyone could hold the engine's connections by not reading."""
        self._keyless.append(request.protocol)
        for oldest in self._keyless[: -self._limits.keyless_requests]:
            self._close(oldest)
        try:
            yield
        finally:
            self._keyless.remove(request.protocol)

    def _close(self, connection: object) -> None:
        if transport := self._quietest_first.pop(connection, None):
            transport.abort()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._quietest_first[handler] = transport

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._quietest_first.pop(handler, None)
