"""A thin streaming proxy, so that the address stays while the engine behind it changes."""

import asyncio
import contextlib
import hmac
import json
import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from inferenceos.engines import Server, Timing
from inferenceos.engines.connection import USER_AGENT
from inferenceos.errors import InferenceOSError, Refused
from inferenceos.serving.control import CONTROL_PATH
from inferenceos.serving.traffic import Traffic

MAX_REQUESTS = 512
_HEALTH = ("/health", "/v1/health")
_STATIC = re.compile(r"/|[\w./@-]+\.(html|js|css|ico|svg|png|webp|woff2?|webmanifest|json|txt)")
_USES_THE_MODEL = re.compile(r"complet|chat|generate|embed|rerank|infill|messages$|responses$")
_RESOURCES = frozenset(
    "options num_ctx num_batch num_gpu num_parallel keep_alive "
    "n_ctx n_batch n_ubatch n_gpu_layers n_parallel".split()
)
_SAMPLING = frozenset(
    "temperature top_k top_p min_p typical_p seed stop num_predict num_keep repeat_last_n "
    "repeat_penalty presence_penalty frequency_penalty".split()
)
_NOT_PASSED_ON = frozenset(
    "connection keep-alive transfer-encoding te trailer upgrade host content-length expect "
    "authorization x-api-key proxy-authorization".split()
)
_TAIL_BYTES, _HELD_SECONDS, _CLIENT_SECONDS = 8192, 0.02, 60
_log = logging.getLogger(__name__)


@dataclass
class Gateway:
    traffic: Traffic
    key: str
    control_key: str
    control: Callable[[str, bytes], str]
    max_body_bytes: int
    record: Callable[[dict[str, Any]], None] | None = None
    _requests: int = 0

    @contextlib.contextmanager
    def listening(self, listener: socket.socket) -> Iterator[None]:
        loop, stop = asyncio.new_event_loop(), asyncio.Event()
        thread = threading.Thread(
            target=loop.run_until_complete, args=[self._run(listener, stop)], daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            loop.close()

    async def _run(self, listener: socket.socket, stop: asyncio.Event) -> None:
        # A client that leaves cancels its handler, which closes the engine's connection.
        runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True, access_log=None, logger=_log),
            shutdown_timeout=0.5,
        )
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        ) as self._session:
            await runner.setup()
            await web.SockSite(runner, listener).start()
            await stop.wait()
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._requests += 1
        try:
            if request.path.startswith(CONTROL_PATH):
                return await self._command(request)
            if self._requests > MAX_REQUESTS:
                raise Refused(f"{MAX_REQUESTS} requests are open already.", 503)
            return await self._proxy(request)
        except InferenceOSError as error:
            status = error.status if isinstance(error, Refused) and error.status else 409
            return web.json_response(_error(str(error), status), status=status)
        finally:
            self._requests -= 1

    async def _command(self, request: web.BaseRequest) -> web.Response:
        if not _presents(request, self.control_key):
            raise Refused("Invalid API Key", 401)
        name, body = request.path.removeprefix(CONTROL_PATH), await self._body(request)
        return web.json_response(text=await asyncio.to_thread(self.control, name, body))

    async def _proxy(self, request: web.BaseRequest) -> web.StreamResponse:
        trusted, path = _presents(request, self.key), request.path
        public = request.method in ("GET", "HEAD") and (path in _HEALTH or _STATIC.fullmatch(path))
        # A browser's preflight never carries a key, and the engine answers it with no content.
        if not (trusted or public or request.method == "OPTIONS"):
            raise Refused("Invalid API Key", 401)
        if path in _HEALTH:
            if not self.traffic.is_open:
                raise Refused(self.traffic.refusal or "Loading model", 503)
            return web.json_response({"status": "ok"}, headers={"Access-Control-Allow-Origin": "*"})
        body = await self._body(request) if trusted else b""
        fields = _fields(body, path)
        while not self.traffic.refusal:
            if entry := self.traffic.enter():
                # A connection that was refused reached no engine, so it can wait for the next.
                with contextlib.suppress(aiohttp.ClientConnectorError):
                    return await self._forward(request, *entry, body, fields, trusted)
            await asyncio.sleep(_HELD_SECONDS)
        raise Refused(self.traffic.refusal, 503)

    async def _body(self, request: web.BaseRequest) -> bytes:
        body, size = bytearray(), request.content_length or 0
        if size <= self.max_body_bytes and request.headers.get("Expect") == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while size <= self.max_body_bytes:
            if not (chunk := await request.content.readany()):
                return bytes(body)
            body += chunk
            size = len(body)
        raise Refused(f"The body is over the limit of {self.max_body_bytes >> 20} MiB.", 413)

    async def _forward(
        self,
        request: web.BaseRequest,
        server: Server,
        ticket: int,
        body: bytes,
        fields: dict[str, Any] | None,
        trusted: bool,
    ) -> web.StreamResponse:
        answered, timing = False, None
        try:
            body = server.admit(request.method, request.path, fields) or body
            headers = {**_passed_on(request.headers), **(server.headers if trusted else {})}
            headers.pop("Content-Encoding", None)  # It was decoded on the way in.
            url = URL(server.url + request.rel_url.raw_path_qs, encoded=True)
            async with self._session.request(
                request.method, url, data=body or None, headers=headers, allow_redirects=False
            ) as answer:
                response = web.StreamResponse(
                    status=answer.status, headers=_passed_on(answer.headers)
                )
                response.content_length = answer.content_length
                await response.prepare(request)
                whole, timing = await self._relay(request, server, answer, response)
            answered = whole and answer.ok and bool(fields and _USES_THE_MODEL.search(request.path))
            users_own = request.headers.get("User-Agent") != USER_AGENT
            if self.record and fields and answered and users_own and "chat" in request.path:
                self.record(fields)
            return response
        except aiohttp.ClientConnectorError:
            raise
        except aiohttp.ClientError as error:
            raise Refused("The engine was lost during this request. Send it again.", 502) from error
        finally:
            self.traffic.leave(ticket, answered, timing)

    async def _relay(
        self,
        request: web.BaseRequest,
        server: Server,
        answer: aiohttp.ClientResponse,
        response: web.StreamResponse,
    ) -> tuple[bool, Timing | None]:
        """Whether the answer came whole, and its speed."""
        tail, first, silence = b"", None, self.traffic.silent_since
        try:
            while chunk := await answer.content.readany():
                # A client that stops reading is dropped, and is no sign of a hung engine.
                silence.pop(answer, None)
                async with asyncio.timeout(_CLIENT_SECONDS):
                    await response.write(chunk)
                silence[answer] = now = time.monotonic()
                tail, first = (tail + chunk)[-_TAIL_BYTES:], first or now
        except TimeoutError:
            if request.transport:
                request.transport.abort()
            return False, None
        except (aiohttp.ClientError, ConnectionError):
            await _end_with_error(request, answer, response)
            return False, None
        finally:
            silence.pop(answer, None)
        await response.write_eof()
        return True, server.timing(tail, time.monotonic() - first) if first else None


async def _end_with_error(
    request: web.BaseRequest, answer: aiohttp.ClientResponse, response: web.StreamResponse
) -> None:
    """An error in the stream's own form, and then no proper end for a client that ignores it."""
    error = json.dumps(_error("The engine was lost during this answer. Send it again.", 502))
    forms = {"text/event-stream": f"\n\ndata: {error}\n\n", "application/x-ndjson": f"{error}\n"}
    with contextlib.suppress(ConnectionError):
        await response.write(forms.get(answer.content_type, "").encode())
    if request.transport:
        request.transport.close()


def _presents(request: web.BaseRequest, key: str) -> bool:
    given = request.headers.get("Authorization") or request.headers.get("X-Api-Key", "")
    return hmac.compare_digest(
        re.sub(r"(?i)^bearer +", "", given).encode(errors="replace"), key.encode()
    )


def _fields(body: bytes, path: str) -> dict[str, Any] | None:
    """None for a body that is not JSON, such as an upload."""
    if not body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return None
    try:
        fields: dict[str, Any] = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refused(f"The body is not valid JSON: {error}.", 400) from error
    # Ollama matches names whatever their case.
    taken = {name for name in fields if name.casefold() in _RESOURCES}
    if path.startswith("/api/") and isinstance(options := fields.get("options") or {}, dict):
        taken = taken - {"options"} | options.keys() - _SAMPLING  # Its own API has both there.
    if taken:
        raise Refused(
            f"A request cannot set {', '.join(sorted(taken))}: the setup decides that.", 400
        )
    return fields


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {k.title(): v for k, v in headers.items() if k.lower() not in _NOT_PASSED_ON}


def _error(message: str, status: int) -> dict[str, object]:
    kinds = {400: "invalid_request_error", 401: "authentication_error", 503: "unavailable_error"}
    return {
        "error": {"message": message, "type": kinds.get(status, "server_error"), "code": status}
    }
