"""Streams the engine's response to the client, and records how it ended."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Mapping

import aiohttp
from aiohttp import web

from inferenceos.serving.gateway.downstream import Downstream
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
_TOOL_CALL = re.compile(
    rb'"(finish_reason|stop_reason|type)": ?"(tool_calls|tool_use|function_call)"'
)
_HEAD_BYTES, _TAIL_BYTES, _CLIENT_SECONDS = 2048, 8192, 60


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {k.title(): v for k, v in headers.items() if k.lower() not in _NOT_PASSED_ON}


async def relay(
    downstream: Downstream, answer: aiohttp.ClientResponse, ticket: Ticket
) -> web.StreamResponse:
    if downstream.response is not None and not answer.ok:  # A keep-alive has sent status 200.
        ticket.outcome = "refused"
        with contextlib.suppress(ValueError, aiohttp.ClientError):
            return await downstream.end_with_error(await answer.json(content_type=None))
        return await downstream.refuse("The engine refused the request.", answer.status)
    response = web.StreamResponse()
    head, tail, first = b"", b"", None
    try:
        headers = passed_on(answer.headers)
        response = await downstream.begin(answer.status, headers, answer.content_length)
        while chunk := await _next_chunk(answer, ticket):
            if first or not chunk.startswith(b":"):  # The engine's keep-alives are comments.
                head, first = head or chunk[:_HEAD_BYTES], first or time.monotonic()
                tail = (tail + chunk)[-_TAIL_BYTES:]
            await _to_client(downstream.write(chunk), ticket)
        if ticket.outcome == "broken":
            lost = downstream.refuse("The engine was lost during this answer. Send it again.", 502)
            await _to_client(lost, ticket)
        else:
            await _to_client(response.write_eof(), ticket)
    except (TimeoutError, ConnectionError):
        if transport := downstream.request.transport:
            transport.abort()
    finally:
        # Clients disconnect at the last event, which can cancel this task before the stream ends.
        if ticket.outcome != "broken" and (answer.content.at_eof() or _LAST_EVENT.search(tail)):
            ticket.outcome = "answered" if answer.ok else "refused"
            ticket.calls_tool = bool(_TOOL_CALL.search(tail))
            if first:
                ticket.timing = ticket.server.timing(head + tail, time.monotonic() - first)
    return response


async def _next_chunk(answer: aiohttp.ClientResponse, ticket: Ticket) -> bytes:
    try:
        return await answer.content.readany()
    except (aiohttp.ClientError, ConnectionError):
        ticket.outcome = "broken"
        return b""


async def _to_client(writing: Awaitable[object], ticket: Ticket) -> None:
    """Write to the client with a timeout. This wait does not count toward an engine hang."""
    ticket.waits_for_client = True
    async with asyncio.timeout(_CLIENT_SECONDS):
        await writing
    ticket.last_chunk_at, ticket.waits_for_client = time.monotonic(), False
