"""An Ollama process that we started. It serves one model, which we create with our settings."""

import contextlib
import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from inferenceos.digests import text_digest
from inferenceos.engines.connection import Connection
from inferenceos.engines.ollama import log
from inferenceos.engines.ollama.client import PLAIN_SAMPLING, OllamaClient
from inferenceos.engines.ollama.model_store import ORIGINAL, OllamaModelStore
from inferenceos.engines.ollama.parameters import parameters
from inferenceos.engines.process import Child
from inferenceos.engines.protocol import Launch, SlotFiles
from inferenceos.engines.records import Chat, Message, Prompt, Timing
from inferenceos.errors import EngineFailure, PromptTooLong, Refused
from inferenceos.models.vocabulary import Vocabulary
from inferenceos.options import Timeouts

_READ_ONLY_ROUTES = ("/", "/api/version", "/api/tags", "/api/ps", "/v1/models")
_MODEL_ROUTES = re.compile(
    r"/api/(chat|generate|embed|embeddings|show)"
    r"|/v1/(chat/completions|completions|embeddings|responses|messages)"
)
_TAKES_TRUNCATE = ("/api/chat", "/api/generate", "/api/embed")
# Any other option could make Ollama load the model again.
_SAMPLING = frozenset(
    "temperature top_k top_p min_p typical_p seed stop num_predict num_keep repeat_last_n "
    "repeat_penalty presence_penalty frequency_penalty".split()
)
_MARKER_TURN = {"role": "user", "content": secrets.token_hex(6)}
_TOOL_PREAMBLE_TOKENS = 512
_TOP_TOKENS, _RESAMPLE_TRIES = 20, 4
# Ollama returns probabilities only if the sampled token is text, so we may have to sample another.
# That does not affect the probabilities, which are taken before sampling.
_RANDOM_SAMPLING = {"temperature": 100, "top_k": 100, "top_p": 1}


class OllamaServer(OllamaClient):
    slot_files: SlotFiles | None = None

    def __init__(self, child: Child, url: str, launch: Launch, timeouts: Timeouts) -> None:
        name = launch.alias or text_digest(launch.model.path, parameters(launch))
        http = Connection(url, None, timeouts.stall_seconds, self.check_alive)
        super().__init__(http, f"inferenceos:{name}")
        self._child, self._launch, self._timeouts = child, launch, timeouts
        self.process = child.process
        self.load_seconds = 0.0
        self.headers: Mapping[str, str] = {}

    def close(self) -> None:
        self._http.close()

    def load(self, model_store: OllamaModelStore) -> None:
        http, seconds = self._http, self._timeouts.load_seconds
        http.wait_for("/api/version", self._timeouts)
        with http.failures(seconds):
            model_store.add_original(http)
            definition = {
                "model": self._model,
                "from": ORIGINAL,
                "parameters": parameters(self._launch),
            }
            if http.post("/api/create", **definition, stream=False).get("status") != "success":
                raise EngineFailure("Ollama did not make the configured model.")
            model_store.link_weights()
            http.post("/api/generate", seconds, model=self._model)
            running = self.read_loaded()
        self.load_seconds = self._child.age_seconds
        self._child.wait_for("runner started")
        self._child.end_load_log()
        logged = log.parse_log(self._child.output)
        if not running or (
            logged.buffers and bool(logged.device_bytes) != bool(running.device_bytes)
        ):
            raise EngineFailure("Ollama's list of loaded models does not agree with its log.")
        reported = {"context": running.context, "buffers": logged.buffers or running.buffers}
        self.loaded = logged.model_copy(update=reported)

    def check_alive(self, wait_seconds: float = 0) -> None:
        if (status := self._child.wait(wait_seconds)) is not None:
            raise EngineFailure(
                f"Ollama exited with status {status}: {log.cause(self._child, status)}"
            )

    def stop(self) -> bool:
        for name in (self._model, ORIGINAL):
            with contextlib.suppress(EngineFailure), self._http.failures():
                self._http.post("/api/generate", 5, model=name, keep_alive=0, stream=False)
        return self._child.stop()

    def is_healthy(self) -> bool:
        return self._http.peek("/api/version") is not None

    def admit(self, method: str, path: str, fields: Mapping[str, Any] | None) -> bytes | None:
        """Send every request to our model, and refuse routes that pull, create or delete models."""
        if method == "OPTIONS" or (method in ("GET", "HEAD") and path in _READ_ONLY_ROUTES):
            return None
        if method != "POST" or not _MODEL_ROUTES.fullmatch(path):
            raise Refused("This service does not offer that part of Ollama's API.", 404)
        if fields is None:
            raise Refused("The body must be a JSON object.", 400)
        kept = {**_in_lower_case(fields), "model": self._model}
        kept.pop("keep_alive", None)
        if isinstance(options := kept.get("options"), dict):
            kept["options"] = {k: v for k, v in _in_lower_case(options).items() if k in _SAMPLING}
        if path in _TAKES_TRUNCATE:
            kept["truncate"] = kept.get("truncate") is True
        return json.dumps(kept).encode()

    def needs_length_check(self, path: str) -> bool:
        """The /v1 routes ignore `truncate`, and /api/embeddings gives a 500 for a long prompt."""
        return bool(_MODEL_ROUTES.fullmatch(path)) and path not in (*_TAKES_TRUNCATE, "/api/show")

    def fits(self, path: str, prompt: Prompt) -> bool:
        """Try the cheapest checks first, since Ollama has no route that counts tokens."""
        if isinstance(prompt, list):
            return True  # Ollama refuses token ids itself.
        try:
            body = self._chat_body(prompt)
        except (TypeError, ValueError, LookupError, AttributeError):
            return True  # Ollama refuses a malformed chat itself too.
        # With no message, Ollama would only load the model.
        if not body["messages"] or self._is_short(body) or self._keeps_every_turn(body):
            return True
        # Send the prompt itself. If it is too long, it is refused at once. If it fits, its prefill
        # is cached for the real request.
        try:
            with self._http.failures():
                if "embed" in path:
                    self._http.post("/api/embed", model=self._model, input=prompt, truncate=False)
                else:
                    self._http.post("/api/chat", **body)
        except Refused as refusal:
            return not isinstance(refusal, PromptTooLong)
        return True

    def _chat_body(self, prompt: Chat | str) -> dict[str, Any]:
        if isinstance(prompt, str):
            prompt = Chat(messages=({"role": "user", "content": prompt},), max_tokens=1)
        body = self._body(prompt)
        body.update(stream=False, format=None, think=None)
        for native, message in zip(body["messages"], prompt.messages, strict=True):
            if images := _images(message):
                native["images"] = images
            if thinking := message.get("reasoning") or message.get("reasoning_content"):
                native["thinking"] = thinking
        return body

    def _is_short(self, body: dict[str, Any]) -> bool:
        """Whether the prompt would fit even if every byte were a token."""
        size = len(json.dumps([body["messages"], body["tools"]])) + self._template_bytes
        has_images = any("images" in message for message in body["messages"])
        size += _TOOL_PREAMBLE_TOKENS if body["tools"] else 0
        return not has_images and size < (self.loaded.context or 0)

    @cached_property
    def _template_bytes(self) -> int:
        """The number of bytes that the template and the Modelfile add to every prompt."""
        with contextlib.suppress(Refused):
            return len(self._render(self._chat_body(".")).encode())
        return 0

    def _keeps_every_turn(self, body: dict[str, Any]) -> bool:
        """Ollama drops the oldest turns until a chat fits, so we add one and see if it stays."""
        marked = {**body, "messages": [_MARKER_TURN, *body["messages"]], "truncate": True}
        with contextlib.suppress(Refused):  # A model for embeddings has no template.
            return _MARKER_TURN["content"] in self._render(marked)
        return False

    def _render(self, body: dict[str, Any]) -> str:
        with self._http.failures():
            answer = self._http.post("/api/chat", **body, _debug_render_only=True)
            return str(answer["_debug_info"]["rendered_template"])

    def timing(self, ends: bytes, seconds: float) -> Timing | None:
        counts = dict(re.findall(rb'"(\w+)":(\d+)', ends))
        if b"eval_duration" in counts:
            depth, tokens = counts.get(b"prompt_eval_count", 0), counts.get(b"eval_count", 0)
            return Timing(int(depth), int(tokens), int(counts[b"eval_duration"]) / 1e9)
        if b"completion_tokens" in counts and ends.rstrip().endswith(b"[DONE]"):
            depth, tokens = counts.get(b"prompt_tokens", 0), counts[b"completion_tokens"]
            return Timing(int(depth), int(tokens) - 1, seconds)
        if b"output_tokens" in counts and ends.startswith(b"event:"):  # Messages or Responses.
            depth, tokens = counts.get(b"input_tokens", 0), counts[b"output_tokens"]
            return Timing(int(depth), int(tokens) - 1, seconds)
        return None

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._launch.model)

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.detokenize(tokens)

    def prompt_tokens(self, request: Chat) -> list[int]:
        text = self._render({**self._body(request), "stream": False})
        tokens, start = self.tokenize(text), self._vocabulary.bos_token
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        """Generate one token per request, so that the result agrees with `next_token`.

        Ollama takes only text, and may tokenize it differently from the tokens that it generated.
        """
        written, ended = list[int](), False
        while len(written) < count and not ended:
            likely, ended = self.next_token([*tokens, *written])
            if not likely:
                break
            written.append(max(likely, key=likely.__getitem__))
        return written

    def next_token(self, tokens: Sequence[int]) -> tuple[dict[int, float], bool]:
        answer = first = self._complete(tokens)
        for seed in range(_RESAMPLE_TRIES):
            if not answer.get("logprobs"):
                answer = self._complete(tokens, **_RANDOM_SAMPLING, seed=seed)
        top = answer["logprobs"][0]["top_logprobs"] if answer.get("logprobs") else ()
        likely: dict[int, float] = {}
        for each in top:
            # A token that is only part of a character comes back mangled, and is left out.
            if (token := self._vocabulary.ids.get(each["token"].encode())) is not None:
                likely.setdefault(token, math.exp(each["logprob"]))
        return likely, first.get("done_reason") == "stop"

    def prefill_seconds(self, tokens: Sequence[int]) -> float:
        return float(self._complete(tokens).get("prompt_eval_duration", 1)) / 1e9

    def _complete(self, tokens: Sequence[int], **sampling: float) -> Any:
        has_bos = tokens[0] == self._vocabulary.bos_token  # Ollama adds that token itself.
        text = self.detokenize(tokens[1:] if has_bos else tokens)
        options = {**PLAIN_SAMPLING, "temperature": 0, "stop": [], "num_predict": 1, **sampling}
        probabilities = {"logprobs": True, "top_logprobs": _TOP_TOKENS}
        with self._http.failures():
            return self._http.post(
                "/api/generate",
                model=self._model,
                prompt=text,
                raw=True,
                stream=False,
                options=options,
                **probabilities,
            )


def _in_lower_case(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Lower the case of the field names, because Ollama matches them case-insensitively."""
    return {name.casefold(): value for name, value in fields.items()}


def _images(message: Message) -> list[str]:
    parts = message["content"] if isinstance(message.get("content"), list) else []
    links = [part["image_url"] for part in parts if "image_url" in part]
    return [(each if isinstance(each, str) else each["url"]).partition(",")[2] for each in links]
