"""The response to one client. It keeps a stream alive while the engine has nothing to send."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.gateway.refusals import cors_headers, error_body

# Clients give up on a silent stream after a minute or more.
KEEP_ALIVE_SECONDS = 15.0
EVENT_STREAM = "text/event-stream"
_COMMENT, _ANTHROPIC_PING = b": keep-alive\n\n", b'event: ping\ndata: {"type": "ping"}\n\n'


class Downstream:
    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.response: web.StreamResponse | None = None
        """This is set once the status has been sent. After that, an error must be an event."""
        self._written_at, self._is_between_events = time.monotonic(), True

    async def begin(
        self, status: int, headers: Mapping[str, str], length: int | None = None
    ) -> web.StreamResponse:
        if self.response is None:
            self.response = web.StreamResponse(status=status, headers=headers)
            self.response.content_length = length
            await self.response.prepare(self.request)
        return self.response

    async def write(self, chunk: bytes) -> None:
        assert self.response is not None
        self._written_at, self._is_between_events = time.monotonic(), chunk.endswith(b"\n\n")
        await self.response.write(chunk)

    async def end_with_error(self, error: object) -> web.StreamResponse:
        """Send an error event, then break the stream so that a client cannot miss the failure."""
        assert self.response is not None
        # Anthropic's clients skip an event that has no name.
        name = "event: error\n" if self.request.path.endswith("/messages") else ""
        text = json.dumps(error)
        forms = {EVENT_STREAM: f"\n\n{name}data: {text}\n\n", "application/x-ndjson": f"{text}\n"}
        with contextlib.suppress(ConnectionError):
            await self.write(forms.get(self.response.content_type, "").encode())
        if self.request.transport:
            self.request.transport.close()
        return self.response

    async def refuse(self, message: str, status: int) -> web.StreamResponse:
        return await self.end_with_error(error_body(message, status))

    @contextlib.asynccontextmanager
    async def kept_alive(self, request: ClientRequest) -> AsyncIterator[None]:
        # Ollama's own API streams lines of JSON, in which no filler is allowed.
        if not (request.streams and request.model_route) or request.path.startswith("/api/"):
            yield
            return
        ping = _ANTHROPIC_PING if request.model_route == "messages" else _COMMENT
        pinging = asyncio.create_task(self._ping(ping))
        try:
            yield
        finally:
            pinging.cancel()

    async def _ping(self, ping: bytes) -> None:
        headers = {"Content-Type": EVENT_STREAM, **cors_headers(self.request)}
        # aiohttp raises RuntimeError for a write after the stream's end.
        with contextlib.suppress(ConnectionError, RuntimeError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS / 3)
                if time.monotonic() - self._written_at >= KEEP_ALIVE_SECONDS:
                    response = await self.begin(200, headers)
                    if response.content_type == EVENT_STREAM and self._is_between_events:
                        await self.write(ping)
