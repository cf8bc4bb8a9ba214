"""Sends chat requests to any llama-server, whether ours or the user's."""

import json
from typing import Any

from inferenceos.engines.connection import Connection, refusal
from inferenceos.engines.protocol import Chat, Loaded, Reply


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
            events = [(at, line) for at, line in arrivals if line.startswith("data: {")]
            return _reply([(at, json.loads(line.removeprefix("data: "))) for at, line in events])


def chat_body(request: Chat) -> dict[str, Any]:
    return {**request.options, "messages": request.messages}


def _reply(events: list[tuple[float, Any]]) -> Reply:
    if error := next((event["error"] for _, event in events if "error" in event), None):
        raise refusal(error)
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
        prompt_tokens=timings["prompt_n"] + timings.get("cache_n", 0),
        cached_tokens=timings.get("cache_n", 0),
        tokens=timings["predicted_n"],
        # If the reply has no visible text, its first event marks the first token.
        first_token_seconds=times[0] if times else events[0][0],
        seconds=ended,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
