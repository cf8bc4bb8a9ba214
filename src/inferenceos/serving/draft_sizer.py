"""Applies a setup's draft policy to each request, and learns from the acceptance of its drafts."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from inferenceos.cards.draft_policy import DraftSize, RequestKind, kind_by_length, kind_of, sizes_in
from inferenceos.engines import Build, Message, Timing
from inferenceos.setup import Setup, Value

_KEPT_CONVERSATIONS = 256
_COPYING_ACCEPTANCE = 0.8
_ENOUGH_DRAFTED = 16  # Fewer draft tokens say too little about the acceptance.
_DECAY = 0.7  # Each answer reduces the weight of the earlier ones by this factor.
# While drafts lose for a kind of request, one request in this many still tries them.
_RETRY_EVERY = 8


@dataclass
class _Acceptance:
    drafted: float = 0.0
    accepted: float = 0.0

    def add(self, timing: Timing) -> None:
        self.drafted = _DECAY * self.drafted + timing.drafted
        self.accepted = _DECAY * self.accepted + timing.accepted

    def is_below(self, share: float, evidence: float = _ENOUGH_DRAFTED) -> bool:
        return self.drafted >= evidence and self.accepted < share * self.drafted

    def reaches(self, share: float) -> bool:
        return self.drafted >= _ENOUGH_DRAFTED and self.accepted >= share * self.drafted


class DraftChoice(NamedTuple):
    kind: RequestKind
    conversation: int
    """A hash of the conversation's opening. No text is kept."""
    fields: dict[str, Any]


class DraftSizer:
    """Only the gateway's thread may call its methods."""

    def __init__(self, policy: Value, field_names: tuple[str, str]) -> None:
        self._sizes, self._field_names = sizes_in(policy), field_names
        self._recent = {kind: _Acceptance() for kind in RequestKind}
        self._conversations: dict[int, _Acceptance] = {}
        self._skipped = Counter[RequestKind]()

    def choose(self, messages: tuple[Message, ...], answer_limit: int | None) -> DraftChoice:
        first_user = next((at for at, each in enumerate(messages) if each.get("role") == "user"), 0)
        conversation = hash(repr(messages[: first_user + 1]))
        kind, so_far = kind_of(messages, answer_limit), self._conversations.get(conversation)
        # A conversation's own answers say more than its wording, in any language.
        if so_far and so_far.reaches(_COPYING_ACCEPTANCE):
            kind = max(RequestKind.COPY, kind, key=lambda each: self._sizes[each].length)
        elif so_far and kind == RequestKind.COPY and so_far.is_below(self._sizes[kind].break_even):
            kind = kind_by_length(messages, answer_limit)
        size = self._sizes[kind]
        # One poor answer must not turn drafts off for the requests of other conversations.
        if self._recent[kind].is_below(size.break_even, evidence=6 * _ENOUGH_DRAFTED):
            self._skipped[kind] += 1
            size = DraftSize() if self._skipped[kind] % _RETRY_EVERY else size
        fields = dict(zip(self._field_names, (size.length, size.confidence), strict=True))
        return DraftChoice(kind, conversation, fields)

    def learn(self, choice: DraftChoice, timing: Timing) -> None:
        if timing.drafted:
            self._recent[choice.kind].add(timing)
        # An answer without drafts still weakens the conversation's evidence, so drafts come back.
        # Reinsert the conversation, so that the least recently used one is first.
        so_far = self._conversations.pop(choice.conversation, _Acceptance())
        so_far.add(timing)
        self._conversations[choice.conversation] = so_far
        if len(self._conversations) > _KEPT_CONVERSATIONS:
            del self._conversations[next(iter(self._conversations))]


def sizer_for(setup: Setup, build: Build) -> DraftSizer | None:
    policy, field_names = setup.get("draft_policy"), build.capabilities.draft_fields
    return DraftSizer(policy, field_names) if policy and field_names else None
