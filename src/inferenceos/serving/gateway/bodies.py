"""Reads request bodies, within a size limit for each and a total limit for all."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from inferenceos.errors import Refused
from inferenceos.units import KIB, MIB

_SILENT_SECONDS = 60
_LEAST_TOTAL_BYTES, _LARGEST_BODIES_AT_ONCE = 128 * MIB, 4
# The connection limit already bounds the memory of small bodies, so they are always accepted.
_SMALL_BYTES = 64 * KIB
# The memory that each JSON value is assumed to take once parsed.
_PARSED_VALUE_BYTES = 64
_STEP_BYTES = 256 * KIB
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(_SILENT_SECONDS))
    data: bytearray = field(default_factory=bytearray)
    is_over: bool = False


class Bodies:
    def __init__(self, max_bytes: int, on_data: Callable[[web.BaseRequest], None]) -> None:
        self._max_bytes, self._on_data = max_bytes, on_data
        self._max_total_bytes = max(_LEAST_TOTAL_BYTES, _LARGEST_BODIES_AT_ONCE * max_bytes)
        self._held: dict[_Upload, int] = {}
        """The memory that each large body takes, ordered from least to most recently active."""

    @contextlib.asynccontextmanager
    async def holding(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        upload = _Upload()
        try:
            yield await self._read(request, upload)
        finally:
            self._held.pop(upload, None)

    async def _read(self, request: web.BaseRequest, upload: _Upload) -> bytes:
        self._check_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with upload.deadline, contextlib.aclosing(_decoded(request)) as chunks:
                async for chunk in chunks:
                    upload.deadline.reschedule(asyncio.get_running_loop().time() + _SILENT_SECONDS)
                    self._on_data(request)
                    upload.data += chunk
                    self._check_size(len(upload.data))
                    self._reserve(upload, len(upload.data))
        except TimeoutError:
            raise Refused("The body arrived too slowly. Send it again.", 408) from None
        except (zlib.error, web.RequestPayloadError, HttpProcessingError):
            raise Refused("The body is not encoded as its headers say.", 400) from None
        finally:
            upload.is_over = True
        body = bytes(upload.data)
        upload.data.clear()
        # JSON that is mostly brackets and commas takes many times its own size once parsed.
        values = sum(map(body.count, (b",", b"{", b"[")))
        self._reserve(upload, len(body) + values * _PARSED_VALUE_BYTES)
        return body

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise Refused(f"The body is over the limit of {self._max_bytes // MIB} MiB.", 413)

    def _reserve(self, upload: _Upload, size: int) -> None:
        """Reserve memory for a body, cancelling the longest stalled uploads if necessary."""
        if size <= _SMALL_BYTES:
            return
        if size > self._max_total_bytes:
            raise Refused("The body has too many JSON values.", 413)
        self._held.pop(upload, None)
        while sum(self._held.values()) + size > self._max_total_bytes:
            if not (stalled := next((each for each in self._held if not each.is_over), None)):
                raise Refused("Too many large requests are open already.", 503)
            del self._held[stalled]
            if not stalled.deadline.expired():
                stalled.deadline.reschedule(0)
        self._held[upload] = size


async def _decoded(request: web.BaseRequest) -> AsyncGenerator[bytes, None]:
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise Refused("The body must be plain, or compressed with gzip or deflate.", 415)
    inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
    while chunk := await request.content.readany():
        if not inflater:
            yield chunk
        # A small chunk can inflate a thousandfold, so other requests get a turn between steps.
        while inflater and (step := inflater.decompress(chunk, _STEP_BYTES)):
            yield step
            chunk = inflater.unconsumed_tail
            await asyncio.sleep(0)
        if inflater and inflater.unused_data:
            raise zlib.error("Something follows the compressed data.")
    if inflater and not inflater.eof:
        raise zlib.error("The compressed data is cut short.")
