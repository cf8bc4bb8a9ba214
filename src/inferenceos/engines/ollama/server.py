"""An Ollama that we started, with one model of our own making."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from inferenceos.digests import text_digest
from inferenceos.engines.connection import Connection
from inferenceos.engines.ollama import log
from inferenceos.engines.ollama.build import parameters
from inferenceos.engines.ollama.client import PLAIN_SAMPLING, OllamaClient
from inferenceos.engines.ollama.shelf import ORIGINAL, Shelf
from inferenceos.engines.process import Child
from inferenceos.engines.protocol import Chat, Launch, Timing
from inferenceos.errors import EngineFailure, Refused
from inferenceos.models.vocabulary import Vocabulary
from inferenceos.settings import Timeouts

_READS = ("/", "/api/version", "/api/tags", "/api/ps", "/v1/models")
_ANSWERS = re.compile(
    r"/api/(chat|generate|embed|embeddings|show)"
    r"|/v1/(chat/completions|completions|embeddings|responses|messages)"
)
_TOP_TOKENS, _HOT_TRIES = 20, 4
# Probabilities come only with a token that is text, and are taken before sampling.
_HOT = {"temperature": 100, "top_k": 100, "top_p": 1}


class OllamaServer(OllamaClient):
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

    def load(self, shelf: Shelf) -> None:
        http, seconds = self._http, self._timeouts.load_seconds
        http.wait_for("/api/version", self._timeouts)
        with http.failures(seconds):
            shelf.add_original(http)
            made = {"model": self._model, "from": ORIGINAL, "parameters": parameters(self._launch)}
            if http.post("/api/create", **made, stream=False).get("status") != "success":
                raise EngineFailure("Ollama did not make the configured model.")
            shelf.link_weights()
            http.post("/api/generate", seconds, model=self._model)
            running = self.read_back()
        self.load_seconds = self._child.age_seconds
        self._child.wait_for("runner started")
        self._child.end_load_log()
        logged = log.parse_log(self._child.output)
        if not running or (
            logged.buffers and bool(logged.device_bytes) != bool(running.device_bytes)
        ):
            raise EngineFailure("Ollama's list of loaded models does not agree with its log.")
        told = {"context": running.context, "buffers": logged.buffers or running.buffers}
        self.loaded = logged.model_copy(update=told)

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
        """Whatever model a client names, it gets ours. It cannot pull, make or delete one."""
        if method == "OPTIONS" or (method in ("GET", "HEAD") and path in _READS):
            return None
        if method != "POST" or not _ANSWERS.fullmatch(path):
            raise Refused("This service does not offer that part of Ollama's API.", 404)
        if fields is None:
            raise Refused("The body must be a JSON object.", 400)
        kept = {name: value for name, value in fields.items() if name.casefold() != "model"}
        return json.dumps({**kept, "model": self._model}).encode()

    def timing(self, tail: bytes, seconds: float) -> Timing | None:
        counts = dict(re.findall(rb'"(\w+)":(\d+)', tail))
        if b"eval_duration" in counts:
            depth, tokens = counts.get(b"prompt_eval_count", 0), counts.get(b"eval_count", 0)
            return Timing(int(depth), int(tokens), int(counts[b"eval_duration"]) / 1e9)
        if b"completion_tokens" in counts and tail.rstrip().endswith(b"[DONE]"):
            depth, tokens = counts.get(b"prompt_tokens", 0), counts[b"completion_tokens"]
            return Timing(int(depth), int(tokens) - 1, seconds)
        return None

    def save_prompts(self) -> None:
        """Ollama cannot."""

    def restore_prompts(self) -> None:
        """Ollama cannot."""

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._launch.model)

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.cut(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.join(tokens)

    def prompt_tokens(self, request: Chat) -> list[int]:
        body = {**self._body(request), "stream": False, "_debug_render_only": True}
        with self._http.failures():
            text = self._http.post("/api/chat", **body)["_debug_info"]["rendered_template"]
        tokens, start = self.tokenize(text), self._vocabulary.start
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        """Token by token, as Ollama cuts each prompt anew and `next_token` must agree with this."""
        written, ended = list[int](), False
        while len(written) < count and not ended:
            likely, ended = self.next_token([*tokens, *written])
            if not likely:
                break
            written.append(max(likely, key=likely.__getitem__))
        return written

    def next_token(self, tokens: Sequence[int]) -> tuple[dict[int, float], bool]:
        answer = first = self._complete(tokens)
        for seed in range(_HOT_TRIES):
            if not answer.get("logprobs"):
                answer = self._complete(tokens, **_HOT, seed=seed)
        top = answer["logprobs"][0]["top_logprobs"] if answer.get("logprobs") else ()
        likely: dict[int, float] = {}
        for each in top:
            # A token that is only part of a character comes back mangled, and is left out.
            if (token := self._vocabulary.ids.get(each["token"].encode())) is not None:
                likely.setdefault(token, math.exp(each["logprob"]))
        return likely, first.get("done_reason") == "stop"

    def read_seconds(self, tokens: Sequence[int]) -> float:
        return float(self._complete(tokens).get("prompt_eval_duration", 1)) / 1e9

    def _complete(self, tokens: Sequence[int], **sampling: float) -> Any:
        text = self.detokenize(tokens[tokens[0] == self._vocabulary.start :])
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
