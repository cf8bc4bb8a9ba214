"""Replays the baseline's own tokens through speculation settings, and counts the work."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from operator import add, eq
from typing import NamedTuple

from inferenceos.cards.draft import Drafting
from inferenceos.cards.draft_policy import DraftSize, sizes_in
from inferenceos.cards.ngram import lookups
from inferenceos.measure.trial import Transcript
from inferenceos.prediction.cost import Curve
from inferenceos.prediction.drafters import Drafter, Text, drafter_for
from inferenceos.setup import Value

# In the ranking, a gain is divided by the first of these for each n-gram method, and by the second
# for a draft model, so that the simpler setup wins a tie.
_METHOD_PENALTY, _DRAFT_PENALTY = 1.01, 1.03
_SHARED_LIMIT = 16  # The default limit of an engine that has one limit for all methods.


class Guess(NamedTuple):
    """Whether a draft model's top token matched the baseline's, and that token's probability."""

    right: bool
    confidence: float


@dataclass(frozen=True)
class DraftRun:
    """A draft model's guesses along every transcript under teacher forcing, and its speed."""

    guesses: Sequence[Sequence[Guess]]
    curve: Curve
    prompt_token_seconds: float


@dataclass
class Tally:
    """Counts of the forward passes and the drafts that some answers took."""

    passes: Counter[int] = field(default_factory=Counter)
    """The number of forward passes at each batch size."""
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    draft_steps: int = 0
    """The number of tokens that a draft model decoded."""
    draft_batches: Counter[int] = field(default_factory=Counter)
    """The batches, by size, with which a draft model caught up with the main model."""
    draft_prefills: int = 0
    """The number of prompts that a draft model processed."""
    requests: int = 1

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Speculation:
    changes: Mapping[str, Value]
    requests: Sequence[tuple[str, Tally]]
    """Each replayed request's class and tally."""
    draft: DraftRun | None = None

    @cached_property
    def tallies(self) -> dict[str, Tally]:
        """The total of each class."""
        totals: dict[str, Tally] = {}
        for name, tally in self.requests:
            totals[name] = totals[name] + tally if name in totals else tally
        return totals

    @property
    def methods(self) -> tuple[str, ...]:
        ngram = self.changes.get("ngram")
        return tuple(each.method for each in lookups(ngram)) if ngram else ()

    @property
    def acceptance(self) -> float | None:
        drafted = sum(tally.drafted for tally in self.tallies.values())
        return sum(tally.accepted for tally in self.tallies.values()) / drafted if drafted else None

    @property
    def assumed_rejections(self) -> dict[int, float]:
        """The number of extra rejected drafts to assume in each class, keyed by batch size.

        They are added to those that the replay found. A method that matches 3 tokens is assumed to
        make one wrong draft, and each further token of the match halves that number.
        """
        # A policy's losing drafts are stopped by the gateway, and long ones are not sent to chat.
        is_fixed = "ngram" in self.changes and "draft_policy" not in self.changes
        found = lookups(self.changes["ngram"]) if is_fixed else []
        return {each.length + 1: min(1.0, 0.5 ** (each.match - 3)) for each in found}

    @property
    def complexity_penalty(self) -> float:
        return _METHOD_PENALTY ** len(self.methods) * (_DRAFT_PENALTY if self.draft else 1.0)


class Simulator:
    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        self.transcripts = transcripts
        self.drafts: dict[str, DraftRun] = {}
        self._texts: list[Text] = []
        for each in transcripts:
            self._texts.append(Text(each.prompt, each.answer, *self._texts[-1:]))

    def replay(
        self,
        changes: Mapping[str, Value],
        only: Iterable[int] | None = None,
        methods_share_length: bool = False,
    ) -> Speculation:
        """Simulate these settings on the transcripts, or on those whose indices are in `only`.

        `methods_share_length` says that the engine drafts as `Capabilities.draft_fields` describes.
        """
        drafting = Drafting.of(changes["draft"]) if "draft" in changes else None
        run = self.drafts[drafting.path] if drafting else None
        found = lookups(changes["ngram"]) if "ngram" in changes else []
        sizes = sizes_in(changes["draft_policy"]) if "draft_policy" in changes else {}
        default_length = _SHARED_LIMIT if methods_share_length else 3
        fixed = DraftSize(
            (drafting and drafting.length) or default_length,
            (drafting and drafting.confidence) or 0,
        )
        requests = []
        for index in range(len(self.transcripts)) if only is None else only:
            transcript, text = self.transcripts[index], self._texts[index]
            tally = _replay(
                text,
                transcript.max_tokens,
                [drafter_for(each, text) for each in found],
                run.guesses[index] if run else None,
                sizes.get(transcript.kind, fixed),
                methods_share_length or bool(sizes),
            )
            requests.append((transcript.class_name, tally))
        return Speculation(changes, requests, run)


def _replay(
    text: Text,
    max_tokens: int,
    drafters: Sequence[Drafter],
    guesses: Sequence[Guess] | None,
    size: DraftSize,
    methods_share_length: bool,
) -> Tally:
    tally = Tally()
    known = text.prompt_length + 1  # Prefill produces the first token.
    behind = 0  # The tokens that a draft model has not seen, if it runs only when it is needed.
    while known < len(text.tokens):
        room = max(0, max_tokens - (known - text.prompt_length) - 1)
        limit = min(room, size.length)
        drafted = accepted = 0
        for drafter in drafters:  # The first method that has a draft is used.
            if draft := drafter.draft(known)[: limit if methods_share_length else room]:
                drafted = len(draft)
                accepted = _leading_true_count(map(eq, draft, text.tokens[known : known + drafted]))
                drafter.learn(accepted)
                behind += accepted + 1
                break
        if guesses is not None and limit and not drafted:
            # After a wrong guess, a real draft model continues from its own tokens. That was not
            # recorded, so its confidences on the baseline's tokens are used instead.
            ahead = guesses[known - text.prompt_length :][:limit]
            confident = _leading_true_count(each.confidence >= size.confidence for each in ahead)
            steps = min(confident + 1, len(ahead))
            # Only one kind of engine keeps the unsure token that ended the draft.
            drafted = steps if methods_share_length else confident
            accepted = _leading_true_count(guess.right for guess in ahead[:drafted])
            tally.draft_steps += steps
            tally.draft_batches.update([behind] if behind else [])
            behind = int(accepted == drafted)  # It never decoded its own last token.
        step = min(accepted + 1, len(text.tokens) - known)
        tally.passes[drafted + 1] += 1
        tally.tokens += step
        tally.drafted += drafted
        tally.accepted += accepted
        known += step
    if methods_share_length:
        tally.draft_prefills = int(tally.draft_steps > 0)
    else:  # The draft model processes the prompt, and every batch that the main model verifies.
        tally.draft_prefills, tally.draft_batches = 1, tally.passes
    return tally


def _leading_true_count(flags: Iterable[bool]) -> int:
    return sum(takewhile(bool, flags))
