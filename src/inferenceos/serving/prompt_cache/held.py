"""Follows which conversations the engine still holds, in its slots or in its host cache."""

from dataclasses import dataclass
from functools import cached_property

from inferenceos.engines import Chat, Loaded
from inferenceos.measure.fingerprint import Fingerprint
from inferenceos.serving.client_request import ClientRequest
from inferenceos.store.prompt_files import Snapshot
from inferenceos.units import MIB

_MAX_TURNS, _MAX_BODY_BYTES = 8, 8 * MIB
# llama.cpp does not take a prompt out of its host cache to reuse less of it than this.
_MIN_HOST_CACHE_SHARE = 0.25


@dataclass(eq=False)
class Turn:
    """One request, on its way through the engine."""

    request: ClientRequest
    prompt_tokens: int = 0
    answer_tokens: int = 0
    awaits_tool: bool = False
    ran_alone: bool = False
    restored: Snapshot | None = None
    prefilled_before: int | None = None
    """The engine's total of prefilled tokens, just after the restore."""
    cannot_be_saved: bool = False

    @cached_property
    def is_text_chat(self) -> bool:
        """Only such a request's state is saved. Another has no `chat` or `fingerprint`."""
        if len(self.request.body) > _MAX_BODY_BYTES or not self.request.chat:
            return False
        contents = [message.get("content") for message in self.chat.messages]
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return bool(contents) and all(isinstance(part, dict) and "text" in part for part in parts)

    @property
    def declines_reuse(self) -> bool:
        """Whether the client asks for a cold prefill, or chooses its own slot."""
        fields = self.request.fields or {}
        return fields.get("cache_prompt") is False or fields.get("id_slot", -1) != -1

    @property
    def chat(self) -> Chat:
        assert self.request.chat
        return self.request.chat

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.chat)

    def tokens_shared_with(self, later: "Turn") -> int:
        return round(self.fingerprint.share_kept_by(later.fingerprint) * self.prompt_tokens)


class HeldTurns:
    """No engine reports this, so it is inferred. A wrong guess costs only time."""

    def __init__(self, loaded: Loaded, bytes_per_token: float) -> None:
        self.turns: list[Turn] = []
        """The last turn of each conversation, newest first."""
        self.in_slot: Turn | None = None
        """The turn that the last used slot is known to hold."""
        self.own_slots = 1 if loaded.unified_cache else loaded.slots or 1
        """How many conversations stay in their slots."""
        mib = loaded.host_cache_mib or 0
        self._host_tokens = float("inf") if mib < 0 else mib * MIB / bytes_per_token

    def add(self, turn: Turn, ran_alone: bool) -> None:
        others = [each for each in self.turns if not turn.fingerprint.extends(each.fingerprint)]
        self.turns, total = [turn, *others][: self.own_slots], 0
        for each in others[self.own_slots - 1 : _MAX_TURNS]:
            total += each.prompt_tokens
            self.turns += [each] if total <= self._host_tokens else []
        self.in_slot = turn if ran_alone else None

    def drop(self, turn: Turn) -> None:
        self.turns = [each for each in self.turns if each is not turn]
        self.in_slot = None if self.in_slot is turn else self.in_slot

    def clear(self) -> None:
        self.turns, self.in_slot = [], None

    def survives_leaving_its_slot(self, turn: Turn) -> bool:
        return self.own_slots > 1 or turn.prompt_tokens <= self._host_tokens

    def best_for(self, turn: Turn) -> Turn | None:
        """Return the held turn from which the engine would reuse the most."""
        usable = [
            each
            for number, each in enumerate(self.turns)
            if each.tokens_shared_with(turn)
            > (number >= self.own_slots) * _MIN_HOST_CACHE_SHARE * each.prompt_tokens
        ]
        return max(usable, key=lambda each: each.tokens_shared_with(turn), default=None)
