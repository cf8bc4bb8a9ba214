"""A llama-server that we started."""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from inferenceos.engines.connection import Connection
from inferenceos.engines.llamacpp.client import WHOLE_CHARACTER, LlamaClient, chat_body
from inferenceos.engines.llamacpp.log import cause_of_exit, parse_load_log
from inferenceos.engines.llamacpp.requests import with_typed_items
from inferenceos.engines.llamacpp.slots import LlamaSlots
from inferenceos.engines.llamacpp.timing import timing_in
from inferenceos.engines.process import LOOPBACK, Child
from inferenceos.engines.protocol import SlotFiles
from inferenceos.engines.records import Chat, Prompt, Timing
from inferenceos.errors import EngineFailure, Refused, RetryableLoadFailure
from inferenceos.options import Timeouts

TOP_TOKENS = 20
_END_OF_LOAD_LOG = "model loaded"
_LOG_FORMAT = re.compile(r"n_ubatch += \d+")
_LATE_LOG_SECONDS = 5


class LlamaServer(LlamaClient):
    _parse_load_log = staticmethod(parse_load_log)
    _slots_class = LlamaSlots

    def __init__(
        self, child: Child, port: int, key: str, timeouts: Timeouts, scratch: Path | None
    ) -> None:
        url = f"http://{LOOPBACK}:{port}"
        super().__init__(Connection(url, key, timeouts.stall_seconds, self.check_alive))
        self._child = child
        self.slot_files: SlotFiles | None = (
            self._slots_class(self._http, scratch) if scratch else None
        )
        self._timeouts = timeouts
        self.process = child.process
        self.load_seconds = 0.0

    def close(self) -> None:
        self._http.close()

    def wait_until_ready(self) -> None:
        properties = self._http.wait_for("/props", self._timeouts)
        self.load_seconds = self._child.age_seconds
        # On a busy machine the log lags, and a part of it would give wrong settings.
        self._child.wait_for(_END_OF_LOAD_LOG, _LATE_LOG_SECONDS)
        self._child.end_load_log()
        self._check_that_it_is_llama_server()
        described = self.loaded_fields(properties)
        self.loaded = self._parse_load_log(self._child.output).model_copy(update=described)

    def _check_that_it_is_llama_server(self) -> None:
        """Refuse an engine whose log we cannot parse, or that answers without its API key.

        With an unknown log format, the checks that settings took effect would all pass vacuously.
        """
        if not _LOG_FORMAT.search(self._child.output):
            raise RetryableLoadFailure(
                "The engine's log is not llama-server's, so it cannot be checked."
            )
        with (
            contextlib.closing(Connection(self.url, None, self._timeouts.stall_seconds)) as keyless,
            self._http.failures(),
        ):
            try:
                keyless.post("/tokenize", content="")
            except Refused as refusal:
                if refusal.status == HTTPStatus.UNAUTHORIZED:
                    return
        raise EngineFailure("The engine answers without its key, so it is not used.")

    def check_alive(self, wait_seconds: float = 0) -> None:
        if (status := self._child.wait(wait_seconds)) is not None:
            cause = cause_of_exit(self._child, status)
            if "couldn't bind" in self._child.output:
                raise RetryableLoadFailure(f"Another program took the engine's port: {cause}")
            raise EngineFailure(f"The engine exited with status {status}: {cause}")

    def stop(self) -> bool:
        return self._child.stop()

    @property
    def headers(self) -> Mapping[str, str]:
        return self._http.headers

    def admit(self, method: str, path: str, fields: Mapping[str, Any] | None) -> bytes | None:
        """Refuse nothing: llama-server ignores unknown fields, and none makes it reload."""
        changed = fields and with_typed_items(path, fields)
        return None if changed is fields else json.dumps(changed).encode()

    def needs_length_check(self, path: str) -> bool:
        return False

    def fits(self, path: str, prompt: Prompt) -> bool:
        return True

    def timing(self, ends: bytes, seconds: float) -> Timing | None:
        return timing_in(ends, seconds)

    def is_healthy(self) -> bool:
        return self._http.peek("/health") is not None

    def prompt_tokens(self, request: Chat) -> list[int]:
        with self._http.failures():
            prompt = self._http.post("/apply-template", **chat_body(request))["prompt"]
            return list(self._http.post("/tokenize", content=prompt, add_special=True)["tokens"])

    def tokenize(self, text: str) -> list[int]:
        with self._http.failures():
            return list(self._http.post("/tokenize", content=text)["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        with self._http.failures():
            return str(self._http.post("/detokenize", tokens=tokens)["content"])

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        with self._http.failures():
            return list(self._complete(tokens, count, return_tokens=True)["tokens"])

    def next_token(self, tokens: Sequence[int]) -> tuple[dict[int, float], bool]:
        with self._http.failures():
            answer = {}
            with contextlib.suppress(Refused):
                answer = self._complete(tokens, 1, n_probs=TOP_TOKENS)
            if not answer.get("completion_probabilities"):
                # With a recurrent model, some builds crash if a prompt is sent twice in a row.
                self._complete(tokens[:-1] or tokens, 1, **WHOLE_CHARACTER)
                answer = self._complete(tokens, 1, n_probs=TOP_TOKENS, **WHOLE_CHARACTER)
            top = top_tokens(answer["completion_probabilities"][0])
            return top, answer.get("stop_type") == "eos"

    def prefill_seconds(self, tokens: Sequence[int]) -> float:
        with self._http.failures():
            timings = self._complete(tokens, 1, **WHOLE_CHARACTER)["timings"]
            return float(timings["prompt_ms"]) / 1000

    def _complete(self, tokens: Sequence[int], count: int, **options: object) -> Any:
        greedy = {"temperature": 0, "cache_prompt": True}
        return self._http.post("/completion", prompt=tokens, n_predict=count, **greedy, **options)


def top_tokens(position: Any) -> dict[int, float]:
    """Return the probability of each top token at one position of an answer."""
    return {
        entry["id"]: math.exp(entry["logprob"])
        for entry in position["top_logprobs"]
        if entry["logprob"] is not None  # The engine writes NaN as null.
    }
