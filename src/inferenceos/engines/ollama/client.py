"""Sends chat requests to any Ollama. It uses the native API, since only that reports timings."""

import json
from typing import Any

from inferenceos.engines.connection import Connection, refusal
from inferenceos.engines.records import Buffer, Chat, Loaded, Message, Reply

_SAMPLING = (
    "temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "repeat_penalty",
    "presence_penalty", "frequency_penalty",
)  # fmt: skip
# Ollama's default penalty of 1.1 would make even greedy output differ from other engines'.
PLAIN_SAMPLING = {"repeat_penalty": 1.0}


class OllamaClient:
    def __init__(self, http: Connection, model: str) -> None:
        self._http = http
        self._model = model
        self.url = http.url
        self.loaded = Loaded()

    def read_loaded(self) -> Loaded | None:
        """Return what /api/ps reports, or None if the model is not loaded.

        Ollama gives only total sizes there, so the KV cache is counted as weights.
        """
        running = self._http.get("/api/ps")["models"]
        if not (entry := next((each for each in running if each["name"] == self._model), None)):
            return None
        sizes = {"CPU": entry["size"] - entry["size_vram"], "GPU": entry["size_vram"]}
        return Loaded(
            context=entry.get("context_length"),
            buffers=tuple(Buffer(place=k, use="weights", size_bytes=v) for k, v in sizes.items()),
        )

    def chat(self, request: Chat, limit_seconds: float | None = None) -> Reply:
        with self._http.failures(limit_seconds):
            arrivals = self._http.stream("/api/chat", self._body(request), limit_seconds)
            return _reply([(at, json.loads(line)) for at, line in arrivals if line])

    def _body(self, request: Chat) -> dict[str, Any]:
        given = request.options
        options = {key: given[key] for key in _SAMPLING if key in given}
        if stop := given.get("stop"):
            options["stop"] = [stop] if isinstance(stop, str) else stop
        if self.loaded.context:  # A different context size would make Ollama reload the model.
            options["num_ctx"] = self.loaded.context
        response_format = given.get("response_format", {})
        return {
            "model": self._model,
            "messages": list(map(_native, request.messages)),
            "options": {**PLAIN_SAMPLING, **options, "num_predict": request.max_tokens},
            "tools": given.get("tools"),
            "format": response_format.get("json_schema", {}).get("schema")
            or ("json" if response_format.get("type") == "json_object" else None),
            "think": given.get("chat_template_kwargs", {}).get("enable_thinking"),
            "truncate": False,  # A silently truncated prompt would look fast.
        }


def _native(message: Message) -> Message:
    """Convert an OpenAI-style message to Ollama's format."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [{"function": {**f, "arguments": json.loads(f["arguments"])}} for f in functions]
    role = "system" if message["role"] == "developer" else message["role"]
    return {"role": role, "content": content, "tool_calls": calls}


def _reply(events: list[tuple[float, Any]]) -> Reply:
    if error := next((event["error"] for _, event in events if "error" in event), None):
        raise refusal(error)
    messages = [event["message"] for _, event in events]
    calls = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    ended, last = events[-1]
    return Reply(
        text="".join(each.get("thinking", "") + each["content"] for each in messages),
        tool_calls="".join(call["name"] + json.dumps(call["arguments"]) for call in calls),
        prompt_tokens=last["prompt_eval_count"],
        tokens=last.get("eval_count", 1),
        first_token_seconds=events[0][0],
        seconds=ended,
        load_seconds=last.get("load_duration", 0) / 1e9,
    )
