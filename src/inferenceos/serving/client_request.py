"""Parses what a client's request needs from the engine, in any of the supported APIs."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inferenceos.engines import Chat
from inferenceos.engines.records import Prompt
from inferenceos.errors import Refused
from inferenceos.serving.prompts import is_token_list, prompts_in

_MODEL_ROUTE = re.compile(
    r"/(completions?|chat|generate|infill|messages|responses|transcriptions"
    r"|embed|embeddings?|rerank|reranking)$"
)
_MEDIA = re.compile(
    rb'"(image|image_url|image_data|multimodal_data|input_(image|audio|video|file)|video_url)"'
)
_ANSWER_LIMITS = {"messages": ["max_tokens"], "responses": ["max_output_tokens"]}
_USUAL_ANSWER_LIMITS = ["n_predict", "max_tokens", "max_completion_tokens"]


@dataclass
class ClientRequest:
    method: str
    path: str
    body: bytes = b""

    def __post_init__(self) -> None:
        self.fields = _parse(self.body)
        """The parsed body, or None if it is not a JSON object (a file upload, for example)."""
        route = _MODEL_ROUTE.search(self.path) if self.method == "POST" and self.body else None
        self.model_route = route[1] if route else ""
        """The last word of the path, or empty if the request does not use the model."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self.path).encode() + self.body).hexdigest()

    @cached_property
    def is_plain_text(self) -> bool:
        """Whether the body is JSON with no media, so that its text bounds its token count."""
        return self.fields is not None and not _MEDIA.search(self.body)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return prompts_in(self.model_route, self.fields)

    @property
    def chat(self) -> Chat | None:
        """The request as a chat, or None if it is of another kind."""
        prompts = self.prompts if self.model_route else []
        return prompts[0] if prompts and isinstance(prompts[0], Chat) else None

    @property
    def is_conversation(self) -> bool:
        """Whether it uses a chat route of OpenAI's, Anthropic's or Ollama's API."""
        is_chat = self.path.endswith("chat/completions")
        return is_chat or self.model_route in ("chat", "generate", "messages", "responses")

    @property
    def streams(self) -> bool:
        return bool(self._get("stream"))

    @property
    def answer_limit(self) -> int | None:
        """The most tokens in each answer, or None if the request sets no limit."""
        if self.model_route.startswith(("embed", "rerank")):
            return 0
        names = _ANSWER_LIMITS.get(self.model_route, _USUAL_ANSWER_LIMITS)
        limits = [limit for limit in map(self._get, names) if limit is not None]
        return max(limits) if limits and all(map(_is_count, limits)) else None

    @property
    def choices(self) -> int:
        return max([1, *filter(_is_count, map(self._get, ("n", "n_cmpl")))])

    @cached_property
    def prompt_count(self) -> int:
        """The number of prompts. Completion, embedding and rerank requests can batch several."""
        names = ("prompt", "input", "content", "documents", "texts")
        lists = [] if self.model_route == "responses" else map(self._get, names)
        batches = [each for each in lists if isinstance(each, list) and not is_token_list(each)]
        return max([1, *map(len, batches)])

    def check_context(self, context: int | None) -> None:
        """Refuse a request for a larger context. Other load options are safe to ignore."""
        for name, value in (self.fields or {}).items():
            nested = name.casefold() == "options" and isinstance(value, dict)
            for hint, wanted in value.items() if nested else [(name, value)]:
                is_context = hint.casefold() in ("num_ctx", "n_ctx")
                if context and is_context and isinstance(wanted, int | float) and wanted > context:
                    raise Refused(
                        f"The request asks for a context of {wanted} tokens, and this service has "
                        f"{context}. Lower {hint}, or start the service with a larger --context.",
                        400,
                    )

    def _get(self, name: str) -> Any:
        return (self.fields or {}).get(name)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0


def _parse(body: bytes) -> dict[str, Any] | None:
    if not body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return None
    try:
        fields: dict[str, Any] = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refused(f"The body is not valid JSON: {error}.", 400) from error
    return fields
