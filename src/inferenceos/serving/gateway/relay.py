"""Streams the engine's response to the client, and records how it ended."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Awaitable, Mapping

import aiohttp
from aiohttp import web

from inferenceos.serving.gateway.refusals import error_body
from inferenceos.serving.traffic import Ticket

_NOT_PASSED_ON = frozenset(
    "connection keep-alive transfer-encoding te trailer upgrade host content-length expect "
    "authorization x-api-key proxy-authorization".split()
)
# Generated text cannot match this, because JSON escapes its quotes and newlines.
_LAST_EVENT = re.compile(
    rb'(?m)^data: \[DONE\]|"(done|stop)": ?true|"finish_reason": ?"\w'
    rb'|"type": ?"(message_stop|response\.completed)"'
)
_TAIL_BYTES, _CLIENT_SECONDS = 8192, 60


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {k.title(): v for k, v in headers.items() if k.lower() not in _NOT_PASSED_ON}


async def relay(
    request: web.BaseRequest, answer: aiohttp.ClientResponse, ticket: Ticket
) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=passed_on(answer.headers))
    response.content_length = answer.content_length
    tail, first = b"", None
    try:
        await response.prepare(request)
        while chunk := await _next_chunk(answer, ticket):
            tail, first = (tail + chunk)[-_TAIL_BYTES:], first or time.monotonic()
            await _to_client(response.write(chunk), ticket)
        if ticket.outcome == "broken":
            await _end_with_error(request, answer, response, ticket)
        else:
            await _to_client(response.write_eof(), ticket)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    finally:
        # Clients disconnect at the last event, which can cancel this task before the stream ends.
        if ticket.outcome != "broken" and (answer.content.at_eof() or _LAST_EVENT.search(tail)):
            ticket.outcome = "answered" if answer.ok else "refused"
            ticket.timing = ticket.server.timing(tail, time.monotonic() - first) if first else None
    return response


async def _next_chunk(answer: aiohttp.ClientResponse, ticket: Ticket) -> bytes:
    try:
        return await answer.content.readany()
    except (aiohttp.ClientError, ConnectionError):
        ticket.outcome = "broken"
        return b""


async def _to_client(writing: Awaitable[None], ticket: Ticket) -> None:
    """Write to the client with a timeout. This wait does not count toward an engine hang."""
    ticket.waits_for_client = True
    async with asyncio.timeout(_CLIENT_SECONDS):
        await writing
    ticket.last_chunk_at, ticket.waits_for_client = time.monotonic(), False


async def _end_with_error(
    request: web.BaseRequest,
    answer: aiohttp.ClientResponse,
    response: web.StreamResponse,
    ticket: Ticket,
) -> None:
    """Send an error event, then break the stream so that a client cannot miss the failure."""
    error = json.dumps(error_body("The engine was lost during this answer. Send it again.", 502))
    forms = {"text/event-stream": f"\n\ndata: {error}\n\n", "application/x-ndjson": f"{error}\n"}
    with contextlib.suppress(ConnectionError):
        await _to_client(response.write(forms.get(answer.content_type, "").encode()), ticket)
    if request.transport:
        request.transport.close()
