"""Alternating fresh trials of two setups, ending in a verdict on their speed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from inferenceos.errors import EngineFailure
from inferenceos.machine import host
from inferenceos.measure.effect import idle_cards
from inferenceos.measure.pairing import require_same_requests
from inferenceos.measure.plan import Plan, plan_for
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.statistics import (
    LOOKS,
    MINIMUM_GAIN,
    Interval,
    Outcome,
    decide,
    interval,
    weighted_mean,
)
from inferenceos.measure.trial import Figures, Trial, cost, figures_by_class
from inferenceos.measure.workloads.workload import Workload
from inferenceos.options import Goal
from inferenceos.record import Record
from inferenceos.setup import Setup
from inferenceos.units import GIB

CLASS_LOSS = 0.95
# A class is "shown slower" when we are 95% sure that it lost more than the clock can resolve.
_SLOWER_RISK, _RESOLUTION = 0.05, 0.99
_SPARE_BYTES = 2 * GIB
_ENOUGH_BLOCK_SECONDS = 3.0

_METRICS: dict[str, Callable[[Figures], float]] = {
    "request_seconds": lambda each: each.seconds,
    "first_token_seconds": lambda each: each.first_token_seconds,
    "reading_tokens_per_second": lambda each: each.read / each.first_token_seconds,
    "generation_tokens_per_second": lambda each: each.token_seconds and 1 / each.token_seconds,
}


class Block(NamedTuple):
    before: Trial
    after: Trial


class Contrast(Record):
    """95% intervals over the blocks. A gain above 1 is better, whichever way the metric runs."""

    before: Interval
    after: Interval
    gain: Interval


class Comparison(Record):
    before: Setup
    after: Setup
    outcome: Outcome
    speedup: Interval
    """On the goal, with the one-sided 99% bound that the verdict rests on."""
    ratios: tuple[float, ...]
    metrics: dict[str, Contrast]
    classes: dict[str, dict[str, Contrast]]
    slower_classes: tuple[str, ...]
    idle_cards: tuple[str, ...] = ()
    """Changes that the engine's counters show to have done nothing."""
    blocks: tuple[Block, ...] = Field((), exclude=True)


@dataclass(frozen=True)
class Experiment:
    runner: TrialRunner
    workload: Workload
    goal: Goal
    pass_seconds: float
    """Roughly how long one request of each class takes, on both setups together."""
    load_seconds: float
    concurrency: int = 1

    @property
    def _rounds(self) -> int:
        """Where requests are quick beside a load, each block holds several."""
        wanted = max(_ENOUGH_BLOCK_SECONDS, self.load_seconds) / self.pass_seconds
        return max(1, min(8, math.floor(wanted + 0.5)))

    @property
    def block_seconds(self) -> float:
        return self._rounds * self.pass_seconds + 2 * self.load_seconds

    def run(self, before: Setup, after: Setup, minimum: float = MINIMUM_GAIN) -> Comparison:
        blocks: list[Block] = []
        while True:
            next_look = min(look for look in LOOKS if look > len(blocks))
            seconds = sum(trial.seconds for trial in blocks[-1]) if blocks else self.block_seconds
            self.runner.dialogue.status(
                f"Confirming on fresh prompts: block {len(blocks) + 1} of {next_look}",
                (next_look - len(blocks)) * seconds,
            )
            blocks.append(self._block(before, after, blocks))
            # With nobody to take a trade-off, more blocks cannot save a setup that slows a class.
            final = not self.runner.dialogue.can_ask
            if comparison := conclude(blocks, self.workload.weights, self.goal, minimum, final):
                return comparison

    def _block(self, before: Setup, after: Setup, done: Sequence[Block]) -> Block:
        plan = plan_for(self.workload, "confirm", self.concurrency, self._rounds, len(done))
        step = -1 if len(done) % 2 else 1
        setups = [before, after][::step]
        if done and self._fit_together(done[0]):
            trials = self.runner.trials(setups, plan)
        else:
            trials = [self.runner.trials([setup], plan)[0] for setup in setups]
        block = Block(*trials[::step])
        _check_same_prompts(block)
        return block

    def _fit_together(self, block: Block) -> bool:
        """With memory to spare, or the engine would fit the second into what the first left."""
        on_host = sum(trial.peak_memory_bytes or math.inf for trial in block)
        on_devices = sum(trial.loaded.device_bytes for trial in block)
        if on_host + _SPARE_BYTES > host.available_memory_bytes():
            return False
        if not on_devices:
            return True
        devices = [device for trial in block for device in trial.loaded.devices]
        # An RPC worker serves one engine at a time.
        free = [0 if device.id.startswith("RPC") else device.free_bytes for device in devices]
        return on_devices + _SPARE_BYTES <= min(free, default=0)

    def sustained_gain(self, before: Setup, after: Setup, warm_seconds: float) -> float:
        """The gain on a machine that each setup has first kept busy for that long."""
        timed = plan_for(self.workload, "confirm", self.concurrency, rounds=2)
        plan = Plan("sustained", timed.rounds, timed.primers, warm_seconds=warm_seconds)
        block = Block(*(self.runner.trials([setup], plan)[0] for setup in (before, after)))
        return _ratio(block, self.workload.weights, self.goal)


def conclude(
    blocks: Sequence[Block],
    weights: Mapping[str, float],
    goal: Goal,
    minimum: float = MINIMUM_GAIN,
    veto_is_final: bool = False,
) -> Comparison | None:
    """None while the blocks leave the question open."""
    ratios = [_ratio(block, weights, goal) for block in blocks]
    if len(blocks) not in LOOKS:
        return None
    sides = [[figures_by_class(trial, block.before) for trial in block] for block in blocks]
    by_class = {
        name: [old[name].seconds / new[name].seconds for old, new in sides] for name in weights
    }
    gains = {name: interval(each, _SLOWER_RISK) for name, each in by_class.items()}
    shown = [name for name, gain in gains.items() if gain.high < _RESOLUTION]
    suspected = [name for name, gain in gains.items() if gain.estimate < CLASS_LOSS]
    decision = decide(ratios, minimum)
    if decision is None and shown and veto_is_final:
        decision = "retained", interval(ratios, LOOKS[len(blocks)])
    if decision is None:
        return None
    if decision[0] == "improved" and suspected and not shown and len(blocks) < max(LOOKS):
        return None
    metrics = _contrasts(sides, weights)
    peaks = [[trial.memory_bytes or 0 for trial in block] for block in blocks]
    if all(map(all, peaks)):
        metrics["peak_memory_bytes"] = _contrast(peaks, more_is_better=False)
    if all(trial.watts for block in blocks for trial in block):
        joules = [
            [cost(t, figures_by_class(t, b.before), weights, "energy") for t in b] for b in blocks
        ]
        metrics["joules"] = _contrast(joules, more_is_better=False)
    return Comparison(
        before=blocks[0].before.setup,
        after=blocks[0].after.setup,
        outcome=decision[0],
        speedup=decision[1],
        ratios=tuple(ratios),
        metrics=metrics,
        classes={name: _contrasts(sides, {name: 1}) for name in weights},
        slower_classes=tuple(dict.fromkeys(shown + suspected)),
        idle_cards=idle_cards(*zip(*blocks, strict=True)),
        blocks=tuple(blocks),
    )


def _ratio(block: Block, weights: Mapping[str, float], goal: Goal) -> float:
    require_same_requests(*block)
    old, new = (cost(each, figures_by_class(each, block.before), weights, goal) for each in block)
    return old / new


def _contrasts(
    sides: Sequence[Sequence[Mapping[str, Figures]]], weights: Mapping[str, float]
) -> dict[str, Contrast]:
    contrasts = {}
    for metric, read in _METRICS.items():
        # One-token answers have no generation speed.
        names = [n for n in weights if all(read(side[n]) > 0 for pair in sides for side in pair)]
        if names:
            pairs = [
                [
                    weighted_mean({name: read(side[name]) for name in names}, weights)
                    for side in pair
                ]
                for pair in sides
            ]
            contrasts[metric] = _contrast(pairs, more_is_better=metric.endswith("per_second"))
    return contrasts


def _contrast(pairs: Sequence[Sequence[float]], more_is_better: bool) -> Contrast:
    return Contrast(
        before=interval([old for old, _ in pairs]),
        after=interval([new for _, new in pairs]),
        gain=interval([new / old if more_is_better else old / new for old, new in pairs]),
    )


def _check_same_prompts(block: Block) -> None:
    """An engine that cuts a prompt short would look fast. Builds' templates differ a little."""
    for name, replies in block.before.replies.items():
        for old, new in zip(replies, block.after.replies[name], strict=True):
            if new.prompt_tokens < 0.9 * old.prompt_tokens - 32:
                raise EngineFailure(
                    f"The new setup read {new.prompt_tokens} of a prompt's {old.prompt_tokens} "
                    "tokens."
                )
