"""Turns simulated forward passes into time, and ranks speculation settings by it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferenceos.cards.draft import Drafting
from inferenceos.cards.ngram import lookups
from inferenceos.engines import Reply
from inferenceos.measure.trial import Figures
from inferenceos.prediction.cost import ClassTimings, Curve, Objective, worst_class
from inferenceos.prediction.speculation import DraftRun, Speculation, Tally
from inferenceos.setup import Setup

# After the batch size changes, a GPU runs this many forward passes without its captured graph.
_PASSES_WITHOUT_GRAPH = 3
_CURVE_DEPTH = 300  # The mean context length at which the batch curve is measured.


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

    def timings_with(
        self, plain: ClassTimings, speculation: Speculation, pessimistic: bool = False
    ) -> ClassTimings:
        """Predict each class's speeds with speculation, from its `plain` speeds without it.

        `pessimistic` adds the cost of rejected drafts that a replay of so few answers may miss.
        """
        shallow = self._shallow_seconds(plain)
        rejections = speculation.assumed_rejections if pessimistic else {}
        return {
            name: self.figures(
                each, speculation.tallies.get(name, Tally()), speculation.draft, shallow, rejections
            )
            for name, each in plain.items()
        }

    def request_gains(self, plain: ClassTimings, speculation: Speculation) -> Iterator[float]:
        """Predict the gain of each replayed request."""
        shallow = self._shallow_seconds(plain)
        for name, tally in speculation.requests:
            without = plain[name]._replace(decode_tokens=tally.tokens)
            yield without.seconds / self.figures(without, tally, speculation.draft, shallow).seconds

    def _shallow_seconds(self, plain: ClassTimings) -> float:
        """Return the decode time per token at the shortest context that was timed."""
        return min(filter(None, (self.curve(1), *(each.token_seconds for each in plain.values()))))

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
            seconds += tally.draft_steps * draft.curve(1)
            seconds += sum(count * draft.curve(size) for size, count in tally.draft_batches.items())
            prefilled_tokens = plain.prefill_tokens * tally.draft_prefills / tally.requests
            draft_prefill_seconds = prefilled_tokens * draft.prompt_token_seconds
        return plain._replace(
            first_token_seconds=plain.first_token_seconds + draft_prefill_seconds,
            token_seconds=seconds / tally.tokens,
        )


class Forecast(NamedTuple):
    speculation: Speculation
    timings: ClassTimings
    gain: float
    worst_class_gain: float
    """The pessimistic gain of the class that gains least."""
    worst_request_gain: float


def rank(
    speculations: Iterable[Speculation], plain: ClassTimings, cost: PassCost, objective: Objective
) -> list[Forecast]:
    forecasts = []
    for each in speculations:
        timings = cost.timings_with(plain, each)
        gain = objective.seconds(plain) / objective.seconds(timings)
        worst = worst_class(plain, cost.timings_with(plain, each, pessimistic=True))[0]
        forecasts.append(Forecast(each, timings, gain, worst, min(cost.request_gains(plain, each))))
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
