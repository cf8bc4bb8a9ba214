import re
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from inferenceos.cards._card import Acts, Card, ChosenBy, Offer, Risk
from inferenceos.cards._drafting import CONFIDENCE, LENGTH
from inferenceos.cards._situation import Situation
from inferenceos.cards._spelling import Arguments, Spelling
from inferenceos.engines import Build, Message
from inferenceos.errors import BadInput
from inferenceos.setup import Value

_SHARE = r"(0(?:\.\d+)?|1(?:\.0+)?)"
_PART = re.compile(rf"(open|copy|long|fixed)=(\d{{1,2}})(?::{_SHARE}(?::{_SHARE})?)?")
# This matches a sentence that gives an order to edit or quote text.
_EDIT_ORDER = re.compile(
    r"(?:^|[.!?:,\n] *|\b(?:please|you|and|now) )(?:add|change|convert|copy|correct|delete|edit"
    r"|extract|fix|format|indent|insert|polish|proofread|quote|refactor|reformat|remove|rename"
    r"|repeat|replace|rewrite|sort|update)\b",
    re.IGNORECASE,
)
_ORDER_CHARACTERS = 240  # An order comes this close to the start or the end of a message.
_MIN_MATERIAL_CHARACTERS = 60
# A prompt is long if it has this many characters for each token of a likely answer.
_LONG_RATIO, _LIKELY_ANSWER_TOKENS = 24, 128


class RequestKind(StrEnum):
    OPEN = "open"
    """The answer is free text, as in most chat."""
    COPY = "copy"
    """The answer is likely to repeat much of the prompt."""
    LONG = "long"
    """Prefill takes most of the time, and a draft model would add its own prefill."""
    FIXED = "fixed"
    """The request has not been sized, as when the engine runs without the gateway."""


class DraftSize(NamedTuple):
    length: int = 0
    """The most tokens to draft. 0 turns speculation off."""
    confidence: float = 0.0
    """A draft model stops after a token whose probability is below this."""
    break_even: float = 0.0
    """The share of draft tokens that must be accepted for drafts of this size to pay."""

    def __str__(self) -> str:
        return re.sub(r"(:0)+$", "", ":".join(f"{part:g}" for part in self)) if self.length else "0"


def sizes_in(value: Value) -> dict[RequestKind, DraftSize]:
    """Parse KIND=LENGTH[:CONFIDENCE[:BREAK_EVEN]],... A kind that is left out gets no drafts."""
    sizes = dict.fromkeys(RequestKind, DraftSize())
    for part in str(value).split(","):
        if not (match := _PART.fullmatch(part.strip())):
            raise BadInput(f"draft_policy is {value!r}. Write it like open=3:0.5,copy=15,long=0.")
        shares = (float(share or 0) for share in match.groups()[2:])
        sizes[RequestKind(match[1])] = DraftSize(int(match[2]), *shares)
    return sizes


def policy_text(sizes: Mapping[RequestKind, DraftSize]) -> str:
    return ",".join(f"{kind}={sizes.get(kind, DraftSize())}" for kind in RequestKind)


def kind_of(messages: Sequence[Message], answer_limit: int | None) -> RequestKind:
    """Guess the kind of a request from its wording and its length."""
    turns = [_text(each) for each in messages if each.get("role") not in ("system", "developer")]
    last = turns[-1] if turns and messages[-1].get("role") == "user" else ""
    ends = f"{last[:_ORDER_CHARACTERS]}\n{last[-_ORDER_CHARACTERS:]}"
    has_material = len(turns) > 1 or "\n" in last.strip() or len(last) > _ORDER_CHARACTERS
    if (
        has_material
        and sum(map(len, turns)) >= _MIN_MATERIAL_CHARACTERS
        and _EDIT_ORDER.search(ends)
    ):
        return RequestKind.COPY
    return kind_by_length(messages, answer_limit)


def kind_by_length(messages: Sequence[Message], answer_limit: int | None) -> RequestKind:
    answer_tokens = min(answer_limit or _LIKELY_ANSWER_TOKENS, _LIKELY_ANSWER_TOKENS)
    is_long = sum(len(_text(each)) for each in messages) > _LONG_RATIO * answer_tokens
    return RequestKind.LONG if is_long else RequestKind.OPEN


def _text(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")


class _Spelling(Spelling):
    """Writes the fixed size, which replaces the draft card's."""

    flags = (*LENGTH, *CONFIDENCE)

    def write(self, value: Value, build: Build) -> Arguments:
        length, confidence, _ = sizes_in(value)[RequestKind.FIXED]
        return Arguments(
            {build.flag(*LENGTH): str(length), build.flag(*CONFIDENCE): str(confidence)}
        )


class DraftPolicy(Card):
    """Long drafts pay when an answer copies its prompt, short ones in chat, and often none after a
    long prompt. The gateway applies the policy to each request, so other launchers cannot.
    """

    id = "draft_policy"
    setting = "how many tokens to draft for each kind of request"
    acts_on = Acts.GENERATION
    value_type = str
    spellings = {"ik": _Spelling()}
    requires = "an engine that takes the size of its drafts in each request"
    quality_risk = Risk.ROUNDING
    treats = ("speculation_losing",)
    chosen_by = ChosenBy.SIMULATION
    can_beat_bandwidth_limit = True
    automatic = ("default", "none", "off")

    def applies(self, situation: Situation) -> bool:
        return situation.build.capabilities.draft_fields is not None

    def offers(self, situation: Situation) -> Iterable[Offer]:
        """Offer nothing, because the simulator composes a policy from the other cards' offers."""
        return ()

    def normalise(self, text: str) -> str:
        return policy_text(sizes_in(text.strip().lower()))
