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
from inferenceos.prediction.cost import ClassSpeeds, Curve, Objective, worst_class
from inferenceos.prediction.drafters import Text, drafter_for
from inferenceos.setup import Setup, Value

# In the ranking, a gain is divided by the first of these for each n-gram method, and by the second
# for a draft model, so that the simpler setup wins a tie.
_METHOD_PENALTY, _DRAFT_PENALTY = 1.01, 1.03
# After the batch size changes, a GPU runs this many forward passes without its captured graph.
_PASSES_WITHOUT_GRAPH = 3
_CURVE_DEPTH = 300  # The mean context length at which the batch curve is measured.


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
    def assumed_rejections(self) -> dict[int, float]:
        """The number of extra rejected drafts to assume in each class, keyed by batch size.

        They are added to those that the replay found. A method that matches 3 tokens is assumed to
        make one wrong draft, and each further token of the match halves that number.
        """
        found = lookups(self.changes["ngram"]) if "ngram" in self.changes else []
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
        self, changes: Mapping[str, Value], only: Iterable[int] | None = None
    ) -> Speculation:
        """Simulate these settings on the transcripts, or on those whose indices are in `only`."""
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
    known = text.prompt_length + 1  # Prefill produces the first token.
    while known < len(text.tokens):
        room = max_tokens - (known - text.prompt_length) - 1
        drafted = accepted = 0
        for drafter in drafters:  # The first method that has a draft is used.
            if draft := drafter.draft(known)[: max(room, 0)]:
                drafted, accepted = (
                    len(draft),
                    _leading_true_count(map(eq, draft, text.tokens[known : known + len(draft)])),
                )
                drafter.learn(accepted)
                break
        if drafting and not drafted and room > 0:
            # After a wrong guess, a real draft model continues from its own tokens. That was not
            # recorded, so its confidences on the baseline's tokens are used instead.
            ahead = guesses[known - text.prompt_length :][: min(drafting.length or 3, room)]
            drafted = _leading_true_count(
                guess.confidence >= (drafting.confidence or 0) for guess in ahead
            )
            accepted = _leading_true_count(guess.right for guess in ahead[:drafted])
            tally.draft_steps += min(drafted + 1, len(ahead))
        step = min(accepted + 1, len(text.tokens) - known)
        tally.passes[drafted + 1] += 1
        tally.tokens += step
        tally.drafted += drafted
        tally.accepted += accepted
        known += step


def _leading_true_count(flags: Iterable[bool]) -> int:
    return sum(takewhile(bool, flags))


@dataclass(frozen=True)
class PassCost:
    """Predicts the cost of verifying drafts on one setup."""

    curve: Curve
    output_share: float
    """The output layer's share of the weights.

    The passes timed for the curve compute logits only for the last token of a batch. Verifying a
    draft computes them for every token.
    """
    on_cpu: bool

    def speeds_with(
        self, plain: ClassSpeeds, speculation: Speculation, pessimistic: bool = False
    ) -> ClassSpeeds:
        """Predict each class's speeds with speculation, from its `plain` speeds without it.

        `pessimistic` adds the cost of rejected drafts that a replay of so few answers may miss.
        """
        shallow = min(
            filter(None, (self.curve(1), *(each.token_seconds for each in plain.values())))
        )
        rejections = speculation.assumed_rejections if pessimistic else {}
        return {
            name: self.figures(
                each, speculation.tallies.get(name, Tally()), speculation.draft, shallow, rejections
            )
            for name, each in plain.items()
        }

    def figures(
        self,
        plain: Figures,
        tally: Tally,
        draft: DraftRun | None = None,
        shallow_seconds: float | None = None,
        rejections: Mapping[int, float] | None = None,
    ) -> Figures:
        if not tally.tokens:
            return plain
        one_token_seconds = self.curve(1)
        # The curve was measured at a short context. On a CPU, a longer context adds attention time
        # to each verified token. That time is estimated as the extra decode time per token. Near
        # the curve's context length this extra is only noise, so its weight falls to 0 there.
        depth_weight = min(1.0, max(0.0, plain.depth / _CURVE_DEPTH - 1)) if self.on_cpu else 0.0
        attention_seconds = depth_weight * max(
            0.0, plain.token_seconds - (shallow_seconds or one_token_seconds)
        )
        # A GPU replays a captured graph while the batch size stays the same. The curve is measured
        # with a changing batch size, so it gives the time without the graph. Verifying a draft also
        # changes the batch size, so the next few passes run without the graph.
        graph_seconds = (
            0.0
            if self.on_cpu
            else _PASSES_WITHOUT_GRAPH * max(0.0, one_token_seconds - plain.token_seconds)
        )

        def verify_seconds(size: int) -> float:
            batch_seconds = max(0.0, self.curve(size) - one_token_seconds) / (
                1 - self.output_share
            ) + graph_seconds * (size > 1)
            return plain.token_seconds + batch_seconds + attention_seconds * (size - 1)

        seconds = sum(count * verify_seconds(size) for size, count in tally.passes.items())
        seconds += sum(
            count * (verify_seconds(size) - verify_seconds(1))
            for size, count in (rejections or {}).items()
        )
        draft_prefill_seconds = 0.0
        if draft:
            # The draft model also processes each prompt, and each batch that the main model
            # verifies.
            seconds += tally.draft_steps * draft.curve(1)
            seconds += sum(count * draft.curve(size) for size, count in tally.passes.items())
            draft_prefill_seconds = plain.prefill_tokens * draft.prompt_token_seconds
        return plain._replace(
            first_token_seconds=plain.first_token_seconds + draft_prefill_seconds,
            token_seconds=seconds / tally.tokens,
        )


class Forecast(NamedTuple):
    speculation: Speculation
    speeds: ClassSpeeds
    gain: float
    worst_class_gain: float
    """The pessimistic gain of the class that gains least."""


def rank(
    speculations: Iterable[Speculation], plain: ClassSpeeds, cost: PassCost, objective: Objective
) -> list[Forecast]:
    forecasts = []
    for each in speculations:
        speeds = cost.speeds_with(plain, each)
        gain = objective.seconds(plain) / objective.seconds(speeds)
        forecasts.append(
            Forecast(
                each,
                speeds,
                gain,
                worst_class(plain, cost.speeds_with(plain, each, pessimistic=True))[0],
            )
        )
    return sorted(forecasts, key=lambda each: each.speculation.complexity_penalty / each.gain)


def tally_of_counters(replies: Sequence[Reply], setup: Setup) -> Tally:
    """Infer the forward passes from the engine's counters, assuming that drafts had full length."""
    ngram, draft = setup.get("ngram"), setup.get("draft")
    lengths = [each.length or 8 for each in lookups(ngram)] if ngram else []
    lengths += [Drafting.of(draft).length or 3] if draft else []
    length = max(lengths, default=int(setup.get("draft_heads") or 3))
    tokens = sum(reply.tokens - 1 for reply in replies)
    drafted, accepted = sum(r.drafted for r in replies), sum(r.accepted for r in replies)
    verifications = min(max(1, round(drafted / length)), tokens - accepted) if drafted else 0
    passes = Counter({1: tokens - accepted - verifications})
    if verifications > 0:
        passes[round(drafted / verifications) + 1] += verifications
    return Tally(passes, tokens, drafted, accepted)
