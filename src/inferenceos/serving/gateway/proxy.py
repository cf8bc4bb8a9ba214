"""A streaming proxy that keeps one address while the engine behind it is replaced."""

import asyncio
import contextlib
import hmac
import json
import re
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Chat, Server
from inferenceos.engines.connection import USER_AGENT
from inferenceos.errors import EngineFailure, InferenceOSError, Refused
from inferenceos.options import Repair
from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.control import CONTROL_PATH
from inferenceos.serving.draft_sizer import DraftChoice, DraftSizer
from inferenceos.serving.faults import fault_log
from inferenceos.serving.gateway.admission import HELD_SECONDS, Admission, Claim
from inferenceos.serving.gateway.bodies import Bodies
from inferenceos.serving.gateway.connections import Connections, Limits
from inferenceos.serving.gateway.downstream import Downstream
from inferenceos.serving.gateway.refusals import cors_headers, refusal
from inferenceos.serving.gateway.relay import passed_on, relay
from inferenceos.serving.misses import MissWatch
from inferenceos.serving.prompt_cache.held import Turn
from inferenceos.serving.repairs import repaired
from inferenceos.serving.traffic import Ticket, Traffic

_HEALTH = ("/health", "/v1/health")
_STATIC = re.compile(r"/|[\w./@-]+\.(html|js|css|ico|svg|png|webp|woff2?|webmanifest|json|txt)")
# With these routes a client could read or replace another conversation's state.
_SLOT_FILES = re.compile(r"/+(slots/+[^/]|(list|delete_prompt|rename_prompt)/*$)")
_WORKERS = 4


@dataclass
class Gateway:
    traffic: Traffic
    key: str
    control_key: str
    control: Callable[[str, bytes], str]
    max_body_bytes: int
    dialogue: Dialogue
    record: Callable[[dict[str, Any]], None] | None = None
    repairs: tuple[Repair, ...] = ()

    @contextlib.contextmanager
    def listening(self, listener: socket.socket) -> Iterator[None]:
        loop, stop = asyncio.new_event_loop(), asyncio.Event()
        loop.set_exception_handler(
            lambda _, context: fault_log.error("", exc_info=context.get("exception"))
        )
        running = self._run(listener, Limits.of_this_process(), stop)
        thread = threading.Thread(target=loop.run_until_complete, args=[running], daemon=True)
        # Token counting has its own threads, so that control commands never queue behind it.
        self._workers = ThreadPoolExecutor(_WORKERS)
        self._cache_worker = ThreadPoolExecutor(1)  # The prompt cache does one thing at a time.
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            for workers in (self._workers, self._cache_worker):
                workers.shutdown(wait=False, cancel_futures=True)
            loop.close()

    async def _run(self, listener: socket.socket, limits: Limits, stop: asyncio.Event) -> None:
        self._connections = Connections(self._handle, limits)
        self._misses = MissWatch(self.dialogue)
        self._bodies = Bodies(self.max_body_bytes, self._connections.mark_active)
        self._admission = Admission(
            self.traffic, limits.model_requests, self._workers, self.dialogue
        )
        runner = web.ServerRunner(self._connections, shutdown_timeout=0.5)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=limits.engine_connections, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        ) as self._session:
            await runner.setup()
            accepting = asyncio.create_task(self._connections.accept_from(listener))
            await stop.wait()
            accepting.cancel()
            await asyncio.wait([accepting])
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._connections.mark_active(request)
        try:
            return await self._route(request)
        except InferenceOSError as error:
            status = error.status if isinstance(error, Refused) and error.status else 409
            return refusal(request, str(error), status)
        except Exception as error:
            fault_log.error("", exc_info=error)
            return refusal(request, "The gateway failed on this request.", 500)

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        path, is_read = request.path, request.method in ("GET", "HEAD")
        if path.startswith(CONTROL_PATH):
            return await self._command(request)
        if is_read and path in _HEALTH:
            if not self.traffic.is_open:
                raise Refused(self.traffic.refusal or "Loading model", 503)
            return web.json_response({"status": "ok"}, headers=cors_headers(request))
        if _has_key(request, self.key):
            if (cache := self.traffic.prompt_cache) and cache.lasting and _SLOT_FILES.match(path):
                raise Refused("InferenceOS manages the engine's slot files itself.", 403)
            async with self._bodies.holding(request) as body:
                with self._connections.serving(request):
                    client_request = ClientRequest(request.method, path, body)
                    return await self._proxy(request, repaired(client_request, self.repairs))
        # A browser's preflight never carries a key, and the engine answers it with no content.
        if request.method == "OPTIONS" or (is_read and _STATIC.fullmatch(path)):
            with self._connections.serving_keyless(request):
                return await self._proxy_keyless(request)
        raise Refused("Invalid API Key", 401)

    async def _command(self, request: web.BaseRequest) -> web.Response:
        if not _has_key(request, self.control_key):
            raise Refused("Invalid API Key", 401)
        name = request.path.removeprefix(CONTROL_PATH)
        async with self._bodies.holding(request) as body:
            with self._connections.serving(request, limited=False):
                return web.json_response(text=await asyncio.to_thread(self.control, name, body))

    async def _proxy_keyless(self, request: web.BaseRequest) -> web.StreamResponse:
        """Forward a request without tracking it, so it cannot delay a pause or look like a hang."""
        client_request = ClientRequest(request.method, request.path)
        while True:
            ticket = Ticket(await self._admission.open_engine(), client_request)
            if (
                response := await self._send(Downstream(request), ticket, Claim(client_request), {})
            ) is not None:
                return response
            await asyncio.sleep(HELD_SECONDS)

    async def _proxy(
        self, request: web.BaseRequest, client_request: ClientRequest
    ) -> web.StreamResponse:
        downstream = Downstream(request)
        try:
            async with downstream.kept_alive(client_request):
                return await self._until_answered(downstream, Claim(client_request))
        except Refused as error:
            if downstream.response is None:
                raise
            return await downstream.refuse(str(error), error.status or 409)

    async def _until_answered(self, downstream: Downstream, claim: Claim) -> web.StreamResponse:
        while True:
            async with self._admission.turn(claim) as server:
                if (response := await self._attempt(downstream, server, claim)) is not None:
                    return response
            await asyncio.sleep(HELD_SECONDS)

    async def _attempt(
        self, downstream: Downstream, server: Server, claim: Claim
    ) -> web.StreamResponse | None:
        request, client_request = downstream.request, claim.request
        client_request.check_context(server.loaded.context)
        if not (ticket := self.traffic.enter(server, client_request)):
            return None
        try:
            async with self._using_prompt_cache(ticket):
                return await self._send(downstream, ticket, claim, server.headers)
        finally:
            self.traffic.leave(ticket)
            if ticket.outcome == "answered" and request.headers.get("User-Agent") != USER_AGENT:
                if self.record and client_request.fields and client_request.is_conversation:
                    self.record(client_request.fields)
                if ticket.timing and client_request.is_conversation:
                    self._in_background(self._misses.add, client_request, ticket.timing, server)

    @contextlib.asynccontextmanager
    async def _using_prompt_cache(self, ticket: Ticket) -> AsyncIterator[None]:
        cache, request, turn = self.traffic.prompt_cache, ticket.request, None
        if cache:
            cache.notice(request)
        if not (cache and request.model_route):
            yield
            return
        cache.begin()
        try:
            if cache.may_have_work:
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._cache_worker, cache.prepare, turn := Turn(request))
            yield
        finally:
            timing = ticket.timing if ticket.outcome == "answered" else None
            cache.finish(turn or Turn(request), timing, ticket.calls_tool)
            if turn and turn.restored and timing:
                self._in_background(cache.judge_restore, turn, timing)

    def _in_background(self, work: Callable[..., None], *arguments: object) -> None:
        def log_fault(done: Future[None]) -> None:
            if not done.cancelled() and (error := done.exception()):
                fault_log.error("", exc_info=error)

        self._workers.submit(work, *arguments).add_done_callback(log_fault)

    async def _send(
        self, downstream: Downstream, ticket: Ticket, claim: Claim, key: Mapping[str, str]
    ) -> web.StreamResponse | None:
        """Forward the request. Return None if it must be retried; the client has seen nothing."""
        request, server, client_request = downstream.request, ticket.server, ticket.request
        sizer, fields = self.traffic.sizer, client_request.fields
        if drafts := sizer and _drafts_for(client_request, sizer):
            fields = {**drafts.fields, **(fields or {})}  # The client's own fields win.
        body = server.admit(client_request.method, client_request.path, fields) or (
            json.dumps(fields).encode() if drafts else client_request.body
        )
        headers = {**passed_on(request.headers), **key}
        headers.pop("Content-Encoding", None)  # It was decoded on the way in.
        url = URL(server.url + request.rel_url.raw_path_qs, encoded=True)
        ticket.outcome = "abandoned"
        try:
            await self._check_prompts_fit(server, client_request)
            answer = await self._session.request(
                client_request.method,
                url,
                data=body or None,
                headers=headers,
                allow_redirects=False,
            )
        except asyncio.CancelledError:
            claim.disconnected_early = True
            raise
        except aiohttp.ClientConnectorError:
            # The request reached no engine, so it can wait for the next one.
            ticket.outcome = "unsent"
            return None
        except Refused:
            ticket.outcome = "refused"
            raise
        except (aiohttp.ClientError, EngineFailure) as error:
            ticket.outcome = "broken"
            raise Refused("The engine was lost during this request. Send it again.", 502) from error
        async with answer:
            # The engine returns 500 when concurrent requests have filled its shared context.
            if answer.status == 500 and claim.has_shared and not claim.alone:
                ticket.outcome, claim.alone = "refused", True
                return None
            try:
                return await relay(downstream, answer, ticket)
            finally:  # A client that leaves at the last event cancels this task.
                if sizer and drafts and ticket.timing:
                    sizer.learn(drafts, ticket.timing)

    async def _check_prompts_fit(self, server: Server, client_request: ClientRequest) -> None:
        def fit() -> bool:
            return all(
                server.fits(client_request.path, prompt) for prompt in client_request.prompts
            )

        loop = asyncio.get_running_loop()
        if server.needs_length_check(client_request.path) and not await loop.run_in_executor(
            self._workers, fit
        ):
            raise Refused(
                f"The prompt exceeds the context length of {server.loaded.context} tokens. "
                "Shorten it, or start the service with a larger --context.",
                400,
            )


def _drafts_for(request: ClientRequest, sizer: DraftSizer) -> DraftChoice | None:
    """Size the drafts of a request that generates text from one prompt."""
    prompts = request.prompts if request.model_route and request.answer_limit != 0 else []
    match prompts:
        case [Chat(messages=messages)]:
            return sizer.choose(messages, request.answer_limit)
        case [str(text)]:
            return sizer.choose(({"role": "user", "content": text},), request.answer_limit)
    return None


def _has_key(request: web.BaseRequest, key: str) -> bool:
    given = request.headers.get("Authorization") or request.headers.get("X-Api-Key", "")
    return hmac.compare_digest(
        re.sub(r"(?i)^bearer +", "", given).encode(errors="replace"), key.encode()
    )
