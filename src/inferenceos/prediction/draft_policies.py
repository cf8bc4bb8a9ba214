"""Composes draft policies: for each kind of request, the draft size that the replay favours."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

from inferenceos.cards.draft_policy import DraftSize, RequestKind, policy_text
from inferenceos.cards.ngram import Lookup
from inferenceos.prediction.cost import ClassTimings, Objective
from inferenceos.prediction.pass_cost import PassCost
from inferenceos.prediction.speculation import Simulator, Speculation, Tally
from inferenceos.setup import Value

# A draft of n tokens is verified in a batch of n + 1, and kernels favour multiples of 4.
_LENGTHS = (1, 3, 7, 15)
_CONFIDENCES = (0, 0.4, 0.6, 0.8)
_MATCHES = (2, 3, 4, 6)
# So few answers are replayed that a smaller gain may be chance.
_WORTH_DRAFTING = 1.02
MIN_REQUEST_GAIN = 0.97


@dataclass(frozen=True)
class _Methods:
    """A choice of speculation methods, with its replay at each draft size."""

    ngram: Lookup | None
    draft_path: str | None
    replays: Mapping[DraftSize, Speculation]


class DraftPolicyComposer:
    def __init__(self, simulator: Simulator, with_ngram: bool, draft_paths: Iterable[str]) -> None:
        self._simulator = simulator
        ngrams = [Lookup("simple", match, max(_LENGTHS)) for match in _MATCHES if with_ngram]
        pairs = itertools.product([None, *ngrams], [None, *draft_paths])
        self._choices = [self._replayed(ngram, path) for ngram, path in pairs if ngram or path]

    def _replayed(self, ngram: Lookup | None, path: str | None) -> _Methods:
        replays = {}
        for size in itertools.starmap(DraftSize, itertools.product(_LENGTHS, _CONFIDENCES)):
            if path or not size.confidence:
                same_for_all = dict.fromkeys(RequestKind, size)
                replays[size] = self._simulator.replay(_changes(ngram, path, same_for_all))
        return _Methods(ngram, path, replays)

    def best(self, plain: ClassTimings, cost: PassCost, objective: Objective) -> list[Speculation]:
        """Return the best policy for each choice of methods, on a setup with these speeds."""
        return [self._best_for(each, plain, cost, objective) for each in self._choices]

    def _best_for(
        self, methods: _Methods, plain: ClassTimings, cost: PassCost, objective: Objective
    ) -> Speculation:
        transcripts, replays = self._simulator.transcripts, methods.replays
        gains = {size: list(cost.request_gains(plain, each)) for size, each in replays.items()}
        sizes = {}
        for kind in {each.kind for each in transcripts}:
            indices = [at for at, each in enumerate(transcripts) if each.kind == kind]
            own_gains = {size: [each[at] for at in indices] for size, each in gains.items()}
            means = {
                size: geometric_mean(each)
                for size, each in own_gains.items()
                if min(each) >= MIN_REQUEST_GAIN
            }
            best = max(means, key=means.__getitem__, default=None)
            if best and means[best] >= _WORTH_DRAFTING:
                requests = [replays[best].requests[at] for at in indices]
                break_even = _break_even(requests, own_gains[best], plain)
                sizes[kind] = best._replace(break_even=round(break_even, 2))
        # Drafts that pay in free text also pay in a copy, even if no such request was replayed.
        if RequestKind.OPEN in sizes and all(each.kind != RequestKind.COPY for each in transcripts):
            sizes[RequestKind.COPY] = sizes[RequestKind.OPEN]
        sizes[RequestKind.FIXED] = min(
            (size for size in replays if min(gains[size]) >= MIN_REQUEST_GAIN),
            key=lambda size: objective.seconds(cost.timings_with(plain, replays[size])),
            default=DraftSize(),
        )
        return self._simulator.replay(_changes(methods.ngram, methods.draft_path, sizes))


def _break_even(
    requests: list[tuple[str, Tally]], gains: list[float], plain: ClassTimings
) -> float:
    """Return the acceptance at which these drafts would have saved no time.

    Each accepted token saves one forward pass, and the drafts cost the same whether or not they are
    accepted.
    """
    needed = 0.0
    for (name, tally), gain in zip(requests, gains, strict=True):
        if tally.tokens:
            saved_seconds = plain[name]._replace(decode_tokens=tally.tokens).seconds * (
                1 - 1 / gain
            )
            needed += tally.accepted - saved_seconds / plain[name].token_seconds
    return min(1.0, max(0.0, needed / sum(tally.drafted for _, tally in requests)))


def _changes(
    ngram: Lookup | None, path: str | None, sizes: Mapping[RequestKind, DraftSize]
) -> dict[str, Value]:
    changes: dict[str, Value] = {"ngram": str(ngram)} if ngram else {}
    changes |= {"draft": path} if path else {}
    return {**changes, "draft_policy": policy_text(sizes)}
