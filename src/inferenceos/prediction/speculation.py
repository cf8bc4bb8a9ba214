"""Ranks speculation settings by replaying the baseline's own tokens through them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from inferenceos.cards.draft import Drafting
from inferenceos.cards.ngram import lookups
from inferenceos.engines import Reply
from inferenceos.measure.trial import Figures, Transcript
from inferenceos.prediction.cost import Curve, Objective, Shape, worst_class
from inferenceos.prediction.drafters import Text, drafter_for
from inferenceos.setup import Setup, Value

# Each extra part has to earn its place: the simpler setup wins a tie.
_PART_COST, _DRAFT_COST = 1.01, 1.03
_UNRECORDED_PASSES = 3
_CURVE_DEPTH = 300  # The mean depth at which the curve is measured.


class Guess(NamedTuple):
    """A draft model's best token at one place in the baseline's answer."""

    right: bool
    confidence: float


@dataclass(frozen=True)
class DraftRun:
    """A draft model, forced once along every transcript."""

    guesses: Sequence[Sequence[Guess]]
    curve: Curve
    prompt_token_seconds: float


@dataclass
class Tally:
    """The passes that some answers took."""

    passes: Counter[int] = field(default_factory=Counter)
    """How many passes checked each number of tokens."""
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    draft_steps: int = 0


@dataclass(frozen=True)
class Speculation:
    changes: Mapping[str, Value]
    tallies: Mapping[str, Tally]
    draft: DraftRun | None = None

    @property
    def methods(self) -> tuple[str, ...]:
        ngram = self.changes.get("ngram")
        return tuple(each.method for each in lookups(ngram)) if ngram else ()

    @property
    def acceptance(self) -> float | None:
        drafted = sum(tally.drafted for tally in self.tallies.values())
        return sum(tally.accepted for tally in self.tallies.values()) / drafted if drafted else None

    @property
    def unseen_misses(self) -> dict[int, float]:
        """By batch size, for each class: one false match of three tokens, half of one of four."""
        found = lookups(self.changes["ngram"]) if "ngram" in self.changes else []
        return {each.length + 1: min(1.0, 0.5 ** (each.match - 3)) for each in found}

    @property
    def handicap(self) -> float:
        return _PART_COST ** len(self.methods) * (_DRAFT_COST if self.draft else 1.0)


class Simulator:
    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        self.transcripts = transcripts
        self.drafts: dict[str, DraftRun] = {}
        self._texts: list[Text] = []
        for each in transcripts:
            self._texts.append(Text(each.prompt, each.answer, *self._texts[-1:]))

    def replay(
        self, changes: Mapping[str, Value], only: Iterable[int] | None = None
    ) -> Speculation:
        """`only` picks some of the transcripts, by their place."""
        drafting = Drafting.of(changes["draft"]) if "draft" in changes else None
        run = self.drafts[drafting.path] if drafting else None
        tallies: dict[str, Tally] = {}
        for index in range(len(self.transcripts)) if only is None else only:
            transcript = self.transcripts[index]
            guesses = run.guesses[index] if run else ()
            tally = tallies.setdefault(transcript.class_name, Tally())
            _replay(self._texts[index], transcript.max_tokens, changes, drafting, guesses, tally)
        return Speculation(changes, tallies, run)


def _replay(
    text: Text,
    max_tokens: int,
    changes: Mapping[str, Value],
    drafting: Drafting | None,
    guesses: Sequence[Guess],
    tally: Tally,
) -> None:
    drafters = (
        [drafter_for(each, text) for each in lookups(changes["ngram"])]
        if "ngram" in changes
        else []
    )
    known = text.prompt_length + 1  # The first token comes with the prompt.
    while known < len(text.tokens):
        room = max_tokens - (known - text.prompt_length) - 1
        drafted = accepted = 0
        for drafter in drafters:  # The first that has a draft is heard.
            if draft := drafter.draft(known)[: max(room, 0)]:
                drafted, accepted = (
                    len(draft),
                    _streak(map(eq, draft, text.tokens[known : known + len(draft)])),
                )
                drafter.learn(accepted)
                break
        if drafting and not drafted and room > 0:
            # Past a wrong guess the draft follows its own text; these confidences stand in.
            ahead = guesses[known - text.prompt_length :][: min(drafting.length or 3, room)]
            drafted = _streak(guess.confidence >= (drafting.confidence or 0) for guess in ahead)
            accepted = _streak(guess.right for guess in ahead[:drafted])
            tally.draft_steps += min(drafted + 1, len(ahead))
        step = min(accepted + 1, len(text.tokens) - known)
        tally.passes[drafted + 1] += 1
        tally.tokens += step
        tally.drafted += drafted
        tally.accepted += accepted
        known += step


def _streak(flags: Iterable[bool]) -> int:
    return sum(takewhile(bool, flags))


@dataclass(frozen=True)
class PassCost:
    """What checking drafts costs on one setup."""

    curve: Curve
    output_share: float
    """Of the weights. The curve scores one token a pass, and a check scores them all."""
    on_cpu: bool

    def shape(self, plain: Shape, speculation: Speculation, wary: bool = False) -> Shape:
        """`wary` adds the wrong drafts that so few answers may not have shown."""
        shallow = min(
            filter(None, (self.curve(1), *(each.token_seconds for each in plain.values())))
        )
        unseen = speculation.unseen_misses if wary else {}
        return {
            name: self.figures(
                each, speculation.tallies.get(name, Tally()), speculation.draft, shallow, unseen
            )
            for name, each in plain.items()
        }

    def figures(
        self,
        plain: Figures,
        tally: Tally,
        draft: DraftRun | None = None,
        shallow_seconds: float | None = None,
        misses: Mapping[int, float] | None = None,
    ) -> Figures:
        if not tally.tokens:
            return plain
        one = self.curve(1)
        # Attention over a prompt deeper than the curve's, which a CPU pays for each token checked.
        # At a like depth the difference is noise, and must not be multiplied.
        beyond = min(1.0, max(0.0, plain.depth / _CURVE_DEPTH - 1)) if self.on_cpu else 0.0
        deeper = beyond * max(0.0, plain.token_seconds - (shallow_seconds or one))
        # A GPU replays a recorded graph while the batch size holds still. The curve, whose sizes
        # keep changing, shows what a pass costs without it; each draft loses it for a few passes.
        switch = 0.0 if self.on_cpu else _UNRECORDED_PASSES * max(0.0, one - plain.token_seconds)

        def check(size: int) -> float:
            more = max(0.0, self.curve(size) - one) / (1 - self.output_share) + switch * (size > 1)
            return plain.token_seconds + more + deeper * (size - 1)

        seconds = sum(count * check(size) for size, count in tally.passes.items())
        seconds += sum(count * (check(size) - check(1)) for size, count in (misses or {}).items())
        reading = 0.0
        if draft:
            # The draft model also reads each prompt, and each batch that the main model checks.
            seconds += tally.draft_steps * draft.curve(1)
            seconds += sum(count * draft.curve(size) for size, count in tally.passes.items())
            reading = plain.read * draft.prompt_token_seconds
        return plain._replace(
            first_token_seconds=plain.first_token_seconds + reading,
            token_seconds=seconds / tally.tokens,
        )


class Forecast(NamedTuple):
    speculation: Speculation
    shape: Shape
    gain: float
    worst: float
    """The gain of the class that fares worst, on the wary side."""


def rank(
    speculations: Iterable[Speculation], plain: Shape, cost: PassCost, objective: Objective
) -> list[Forecast]:
    forecasts = []
    for each in speculations:
        shape = cost.shape(plain, each)
        gain = objective.seconds(plain) / objective.seconds(shape)
        forecasts.append(
            Forecast(each, shape, gain, worst_class(plain, cost.shape(plain, each, wary=True))[0])
        )
    return sorted(forecasts, key=lambda each: each.speculation.handicap / each.gain)


def tally_of_counters(replies: Sequence[Reply], setup: Setup) -> Tally:
    """The passes behind the engine's counters, taking each draft to be of full length."""
    ngram, draft = setup.get("ngram"), setup.get("draft")
    lengths = [each.length or 8 for each in lookups(ngram)] if ngram else []
    lengths += [Drafting.of(draft).length or 3] if draft else []
    length = max(lengths, default=int(setup.get("draft_heads") or 3))
    tokens = sum(reply.tokens - 1 for reply in replies)
    drafted, accepted = sum(r.drafted for r in replies), sum(r.accepted for r in replies)
    checks = min(max(1, round(drafted / length)), tokens - accepted) if drafted else 0
    passes = Counter({1: tokens - accepted - checks})
    if checks > 0:
        passes[round(drafted / checks) + 1] += checks
    return Tally(passes, tokens, drafted, accepted)
