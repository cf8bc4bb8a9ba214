"""Sends chat requests to any llama-server, whether ours or the user's."""

import json
from typing import Any

from inferenceos.engines.connection import Connection, refusal
from inferenceos.engines.records import Chat, Loaded, Reply

# Builds fail, or report nothing, when the only generated token is part of a UTF-8 character. This
# bias forces a whole character. It does not affect the probabilities, which are taken before
# sampling.
WHOLE_CHARACTER = {"logit_bias": [["a", 1000]]}


class LlamaClient:
    def __init__(self, http: Connection) -> None:
        self._http = http
        self.url = http.url
        self.loaded = Loaded()

    def loaded_fields(self, properties: Any) -> dict[str, Any]:
        """Return the fields of `Loaded` that the server's /props and /slots report."""
        slots = self._http.peek("/slots")
        return {
            "context": properties.get("default_generation_settings", {}).get("n_ctx"),
            "slots": properties.get("total_slots"),
            "speculating": slots[0].get("speculative") if slots else None,
        }

    def chat(self, request: Chat, limit_seconds: float | None = None) -> Reply:
        body = {**chat_body(request), "max_tokens": request.max_tokens, "stream": True}
        with self._http.failures(limit_seconds):
            arrivals = self._http.stream("/v1/chat/completions", body, limit_seconds)
            return _reply(events_in(arrivals))


def chat_body(request: Chat) -> dict[str, Any]:
    return {**request.options, "messages": request.messages}


def prompt_length(timings: Any) -> int:
    """Return the length of the whole prompt, including its cached tokens."""
    # ik_llama.cpp gives no count of cached tokens, but gives the position after the answer.
    if "n_past" in timings:
        return int(max(timings["prompt_n"], timings["n_past"] - timings["predicted_n"]))
    return int(timings["prompt_n"] + timings.get("cache_n", 0))


def events_in(arrivals: list[tuple[float, str]]) -> list[tuple[float, Any]]:
    """Parse a stream's events, with their times. Raise an error if the stream holds one."""
    lines = ((at, line) for at, line in arrivals if line.startswith("data: {"))
    events = [(at, json.loads(line.removeprefix("data: "))) for at, line in lines]
    if error := next((event["error"] for _, event in events if "error" in event), None):
        raise refusal(error)
    return events


def _reply(events: list[tuple[float, Any]]) -> Reply:
    text, calls, times = [], [], []
    for at, event in events:
        delta = event["choices"][0]["delta"] if event.get("choices") else {}
        piece = (delta.get("reasoning_content") or "") + (delta.get("content") or "")
        functions = [call.get("function", {}) for call in delta.get("tool_calls") or ()]
        text.append(piece)
        calls += [
            function.get("name", "") + function.get("arguments", "") for function in functions
        ]
        if piece or functions:
            times.append(at)
    ended, last = events[-1]
    timings = last["timings"]
    return Reply(
        text="".join(text),
        tool_calls="".join(calls),
        prompt_tokens=prompt_length(timings),
        cached_tokens=prompt_length(timings) - timings["prompt_n"],
        tokens=timings["predicted_n"],
        # If the reply has no visible text, its first event marks the first token.
        first_token_seconds=times[0] if times else events[0][0],
        seconds=ended,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
