"""Accepts connections within the open file limit, and reserves files for the supervisor."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from aiohttp import web

from inferenceos.errors import Refused
from inferenceos.serving.faults import fault_log

_WANTED_FILES, _RESERVED_FILES = 1024, 64
_MAX_HEADERS = 64
_ACCEPT_AGAIN_SECONDS = 0.05


class Limits(NamedTuple):
    """How many of each may be open at once. The defaults assume a limit of 1,024 open files."""

    connections: int = 640
    requests: int = 512
    """Requests with the key. This is below `connections`, so a new connection always has room."""
    keyless_requests: int = 32
    engine_connections: int = 192
    model_requests: int = 128
    """Requests that use the model. The other engine connections serve those that cannot wait."""

    @classmethod
    def of_this_process(cls) -> "Limits":
        share = (_allow_open_files() - _RESERVED_FILES) / (_WANTED_FILES - _RESERVED_FILES)
        return cls(*(max(1, int(most * min(1, share))) for most in cls()))


def _allow_open_files() -> int:
    """Raise the soft limit on open files if it is low, as on macOS. Return how many to use."""
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (_WANTED_FILES if each == resource.RLIM_INFINITY else each for each in limits)
    if soft < (allowed := min(hard, _WANTED_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, limits[1]))
    return allowed


class Connections(web.Server):
    """An HTTP server that, when full, closes the longest idle connection to accept a new one."""

    def __init__(
        self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], limits: Limits
    ) -> None:
        super().__init__(
            handle,
            handler_cancellation=True,  # A disconnect closes the engine's connection too.
            auto_decompress=False,
            max_headers=_MAX_HEADERS,
            access_log=None,
            logger=fault_log,
        )
        self._limits = limits
        self._longest_idle_first: dict[object, asyncio.Transport] = {}
        self._served: set[object] = set()
        self._keyless: list[object] = []

    async def accept_from(self, listener: socket.socket) -> None:
        """Accept one at a time, since asyncio's own server takes a whole backlog at once."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
                if len(self._longest_idle_first) >= self._limits.connections:
                    self._close(
                        next((c for c in self._longest_idle_first if c not in self._served), 0)
                    )
                await loop.connect_accepted_socket(self, accepted)
            except OSError:  # The client has gone, or the rest of the program has used the files.
                await asyncio.sleep(_ACCEPT_AGAIN_SECONDS)

    def mark_active(self, request: web.BaseRequest) -> None:
        if transport := self._longest_idle_first.pop(request.protocol, None):
            self._longest_idle_first[request.protocol] = transport

    @contextlib.contextmanager
    def serving(self, request: web.BaseRequest, limited: bool = True) -> Iterator[None]:
        """Protect the connection of a complete, authenticated request from being closed."""
        if limited and len(self._served) >= self._limits.requests:
            raise Refused(f"{self._limits.requests} requests are open already.", 503)
        self._served.add(request.protocol)
        try:
            yield
        finally:
            self._served.discard(request.protocol)
            self.mark_active(request)

    @contextlib.contextmanager
    def serving_keyless(self, request: web.BaseRequest) -> Iterator[None]:
        """Limit requests with no key by closing the oldest.

        Otherwise anyone could tie up the connections to the engine by never reading a response.
        """
        self._keyless.append(request.protocol)
        for oldest in self._keyless[: -self._limits.keyless_requests]:
            self._close(oldest)
        try:
            yield
        finally:
            self._keyless.remove(request.protocol)

    def _close(self, connection: object) -> None:
        if transport := self._longest_idle_first.pop(connection, None):
            transport.abort()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._longest_idle_first[handler] = transport

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._longest_idle_first.pop(handler, None)
