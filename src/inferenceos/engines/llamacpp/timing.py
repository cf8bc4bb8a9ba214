"""Reads the token counts and timings from a llama-server's response, in any of its APIs."""

import contextlib
import json
import re

from inferenceos.engines.llamacpp.client import prompt_length
from inferenceos.engines.records import Timing

# Generated text cannot match these, because JSON escapes its quotes.
_TIMINGS = re.compile(rb'"timings": ?(\{[^{}]*\})')
_USAGE = re.compile(rb'"usage": ?\{(?:[^{}]|\{[^{}]*\})*\}')
_COUNT = re.compile(rb'"(\w+)": ?(\d+)')


def timing_in(ends: bytes, stream_seconds: float) -> Timing | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        timings = json.loads(_TIMINGS.findall(ends)[-1])
        return Timing(
            depth=prompt_length(timings),
            tokens=int(timings["predicted_n"]),
            seconds=timings["predicted_ms"] / 1000,
            drafted=int(timings.get("draft_n", 0)),
            accepted=int(timings.get("draft_n_accepted", 0)),
            cached=prompt_length(timings) - int(timings["prompt_n"]),
            prefill_seconds=timings.get("prompt_ms", 0) / 1000 or None,
        )
    return _from_usage(ends, stream_seconds)


def _from_usage(ends: bytes, stream_seconds: float) -> Timing | None:
    """Read the Messages and Responses APIs, which give counts but mostly no timings."""
    counts = {name: int(n) for name, n in _COUNT.findall(b"".join(_USAGE.findall(ends)))}
    if not {b"input_tokens", b"output_tokens"} <= counts.keys():
        return None
    # Only Anthropic's API leaves the cached tokens out of `input_tokens`.
    read_from_cache = counts.get(b"cache_read_input_tokens")
    tokens, is_stream = counts[b"output_tokens"], ends.startswith(b"event:")
    return Timing(
        depth=counts[b"input_tokens"] + (read_from_cache or 0),
        tokens=tokens,
        # A stream begins with its first token, so it spans one token fewer than it holds.
        seconds=stream_seconds * tokens / (tokens - 1) if is_stream and tokens > 1 else 0.0,
        cached=counts.get(b"cached_tokens", read_from_cache),
    )
