"""Saves and restores the slots of a llama-server, through its /slots routes."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inferenceos.engines.connection import Connection
from inferenceos.engines.llamacpp.client import WHOLE_CHARACTER
from inferenceos.errors import EngineFailure

# Newer builds put this mark, a version and a count before a file's tokens.
_PACKED_MARK, _PACKED_HEADER = -1, 3
_UNLIKE_ANY_PROMPT = [200, 201]  # Given as token ids, it gets no start token.
_ANSWER_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


class LlamaSlots:
    saves_whole_state = False

    def __init__(self, http: Connection, folder: Path) -> None:
        self._http, self.folder = http, folder

    def last_used_slot(self) -> int:
        with self._http.failures():
            return int(max(self._http.get("/slots"), key=lambda s: s.get("id_task", -1))["id"])

    def vacate_slot(self) -> int:
        # A prompt that resembles no other gets the least recently used slot.
        self.erase(slot := int(self._complete(prompt=_UNLIKE_ANY_PROMPT)["id_slot"]))
        return slot

    def save(self, slot: int, name: str) -> int:
        return int(self._act("save", slot, filename=name)["n_saved"])

    def restore(self, slot: int, name: str) -> None:
        self._act("restore", slot, filename=name)

    def erase(self, slot: int) -> None:
        self._act("erase", slot)

    def saved_tokens(self, name: str) -> list[int]:
        tokens = array("i")
        try:
            with (self.folder / name).open("rb") as file:
                _magic, _version, count = struct.unpack("3I", file.read(12))
                tokens.fromfile(file, count)
        except (struct.error, EOFError, ValueError):
            raise EngineFailure("The engine's slot file has an unknown format.") from None
        if tokens and tokens[0] == _PACKED_MARK:
            tokens = tokens[_PACKED_HEADER : _PACKED_HEADER + tokens[_PACKED_HEADER - 1]]
        return tokens.tolist()

    def prefill(self, slot: int, tokens: Sequence[int]) -> None:
        # The one token that is sampled is never decoded, so it does not enter the slot.
        self._complete(prompt=tokens, id_slot=slot)

    def replay(self, path: str, fields: Mapping[str, Any]) -> None:
        limits = dict.fromkeys(_ANSWER_LIMITS, 1)
        with self._http.failures():
            # Only a stream copes with an answer that ends inside a character or a tool call.
            self._http.stream(path, {**fields, **limits, "n": 1, "stream": True}, None)

    def tokens_prefilled(self) -> int | None:
        return None

    def _complete(self, **fields: object) -> Any:
        with self._http.failures():
            return self._http.post(
                "/completion", n_predict=1, cache_prompt=True, **WHOLE_CHARACTER, **fields
            )

    def _act(self, action: str, slot: int, **fields: str) -> Any:
        with self._http.failures():
            return self._http.post(f"/slots/{slot}?action={action}", **fields)
