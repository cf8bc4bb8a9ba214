"""An ik_llama.cpp server that we started."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from inferenceos.engines.ik.log import parse_load_log
from inferenceos.engines.ik.requests import rewritten
from inferenceos.engines.ik.slots import IkSlots
from inferenceos.engines.llamacpp.client import WHOLE_CHARACTER, events_in
from inferenceos.engines.llamacpp.server import TOP_TOKENS, LlamaServer, top_tokens
from inferenceos.engines.protocol import token_count
from inferenceos.engines.records import (
    MAX_TEMPLATE_TOKENS,
    Chat,
    Prompt,
    Reply,
)
from inferenceos.errors import Refused

_GENERATING_ROUTES = ("/completion", "/completions", "/responses", "/messages")
_BIAS_FLAGS = {"-l", "--logit-bias", "--ignore-eos"}
_GATE_DRAFT = 3


class _Continuation(NamedTuple):
    text: str
    positions: list[Any]
    """Each generated token, with the top tokens at its position."""
    timings: Any


class IkServer(LlamaServer):
    _parse_load_log = staticmethod(parse_load_log)
    _slots_class = IkSlots

    def loaded_fields(self, properties: Any) -> dict[str, Any]:
        fields = super().loaded_fields(properties)
        del fields["speculating"]  # Only the log reports it.
        # Nothing reports whether the weights are mapped, and macOS does not list mappings.
        with contextlib.suppress(AttributeError, psutil.Error, OSError):
            mappings = self.process.memory_maps()  # type: ignore[attr-defined,unused-ignore]
            weights = Path(properties["model_path"]).resolve().name
            fields["mapped"] = any(Path(each.path).name == weights for each in mappings)
        return fields

    def is_healthy(self) -> bool:
        """Ask for /props, since this engine's /health waits for the current forward pass."""
        return self._http.peek("/props") is not None

    @cached_property
    def _bias_reset(self) -> dict[str, Any]:
        """Unless a request has these fields, some builds keep the previous one's logit_bias.

        They would also clear a bias from the user's flags.
        """
        with contextlib.suppress(psutil.Error):
            if _BIAS_FLAGS & set(self.process.cmdline()):
                return {}
        return {"logit_bias": []}

    def chat(self, request: Chat, limit_seconds: float | None = None) -> Reply:
        options = {**self._bias_reset, **request.options}
        return super().chat(request.model_copy(update={"options": options}), limit_seconds)

    def admit(self, method: str, path: str, fields: Mapping[str, Any] | None) -> bytes | None:
        if path == "/infill":  # The route takes other fields than llama.cpp's, and can crash.
            raise Refused("This engine does not support infill.", 501)
        if fields is None or not path.endswith(_GENERATING_ROUTES):
            return None
        if fields.get("n") not in (None, 1):  # It would answer 500, which clients retry.
            raise Refused("This engine gives only one choice for a request. Leave n out.", 400)
        return json.dumps(rewritten(path, {**self._bias_reset, **fields})).encode()

    def needs_length_check(self, path: str) -> bool:
        """It answers an overlong prompt with status 500, which clients would retry."""
        return path.endswith(_GENERATING_ROUTES)

    def fits(self, path: str, prompt: Prompt) -> bool:
        context = self.loaded.context or 0
        if len(ascii(prompt)) + MAX_TEMPLATE_TOKENS < context:  # No token is shorter than a byte.
            return True
        try:
            return token_count(self, prompt) < context
        except Refused:
            return True  # The engine will give its own reason for refusing it.

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        # The quality gate must see drafts at work, even if only a policy turns them on.
        answer = self._continue(tokens, count, n_probs=1, **{"speculative.n_max": _GATE_DRAFT})
        generated = [position["id"] for position in answer.positions]
        # A token that ends inside a character is not listed, so then only the text is complete.
        if not (text := self.detokenize(generated)).startswith(answer.text):
            return self.tokenize(answer.text)
        # Some builds drop the end of a draft that reaches the limit.
        if 0 < len(generated) < count <= answer.timings["predicted_n"] and text == answer.text:
            return [*generated, *self.generate([*tokens, *generated], count - len(generated))]
        return generated

    def next_token(self, tokens: Sequence[int]) -> tuple[dict[int, float], bool]:
        top, text = self._top_tokens(tokens, TOP_TOKENS)
        scale = 2 / (1 + sum(top.values())) if self._counts_tail_twice else 1
        # Only a token that ends the answer has no text of its own.
        return {token: probability * scale for token, probability in top.items()}, not text

    def prefill_seconds(self, tokens: Sequence[int]) -> float:
        return float(self._continue(tokens, 1).timings["prompt_ms"]) / 1000

    def _top_tokens(self, tokens: Sequence[int], count: int) -> tuple[dict[int, float], str]:
        answer = self._continue(tokens, 1, n_probs=count)
        if not answer.positions:
            answer = self._continue(tokens, 1, n_probs=count, **WHOLE_CHARACTER)
        with self._http.failures():
            return top_tokens(answer.positions[0]), answer.text

    @cached_property
    def _counts_tail_twice(self) -> bool:
        """Whether the build divides each probability by 1 plus the total of the unlisted tokens."""
        uncertain = self.tokenize("The")[-1:]
        alone, listed = (max(self._top_tokens(uncertain, count)[0].values()) for count in (1, 2000))
        return listed > 1.05 * alone

    def _continue(self, tokens: Sequence[int], count: int, **options: object) -> _Continuation:
        """Only OpenAI's route gives token ids, and only its stream copes with every token."""
        body = {"prompt": tokens, "n_predict": count, "temperature": 0, "stream": True}
        with self._http.failures():
            # Some builds never end a stream whose only token is a part of a character.
            arrivals = self._http.stream(
                "/v1/completions", {**body, **self._bias_reset, **options}, None, '"timings":{'
            )
            events = [event for _, event in events_in(arrivals)]
            choices = [event["choices"][0] for event in events]
            return _Continuation(
                text="".join(choice["text"] for choice in choices),
                positions=[
                    position
                    for choice in choices
                    for position in (choice["logprobs"] or {}).get("content", ())
                ],
                timings=events[-1]["timings"],
            )
