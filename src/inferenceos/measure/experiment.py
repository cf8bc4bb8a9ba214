"""Compares two setups in alternating trials, until there is a verdict on their speed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic import Field

from inferenceos.errors import EngineFailure
from inferenceos.machine import host
from inferenceos.measure.effect import idle_cards
from inferenceos.measure.pairing import require_same_requests
from inferenceos.measure.plan import Plan, plan_for
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.statistics import (
    FIRST_FULL_LOOK,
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

# A request class, or generation as a whole, counts as slower if its estimated gain is below this.
MIN_CLASS_GAIN = 0.95
# A class is proven slower if it lost over 1% with 95% confidence. The timings cannot resolve a
# smaller loss.
_SLOWER_RISK, _RESOLUTION = 0.05, 0.99
# Both setups are loaded at once only if this much memory stays free.
_SPARE_BYTES = 2 * GIB
_ENOUGH_BLOCK_SECONDS = 3.0


class _Metric(NamedTuple):
    value_of: Callable[[Figures], float]
    more_is_better: bool


_METRICS = {
    "request_seconds": _Metric(lambda each: each.seconds, more_is_better=False),
    "first_token_seconds": _Metric(lambda each: each.first_token_seconds, more_is_better=False),
    "reading_tokens_per_second": _Metric(
        lambda each: each.prefill_tokens / each.first_token_seconds, more_is_better=True
    ),
    "generation_tokens_per_second": _Metric(
        lambda each: each.token_seconds and 1 / each.token_seconds, more_is_better=True
    ),
}


class Block(NamedTuple):
    """One trial of each setup, on the same requests."""

    before: Trial
    after: Trial


class Contrast(Record):
    """One metric's 95% intervals over the blocks. A gain above 1 is always an improvement."""

    before: Interval
    after: Interval
    gain: Interval


class Comparison(Record):
    before: Setup
    after: Setup
    outcome: Outcome
    speedup: Interval
    """The gain on the tuning goal. Its lower bound is the one-sided 99% bound for the verdict."""
    ratios: tuple[float, ...]
    metrics: dict[str, Contrast]
    classes: dict[str, dict[str, Contrast]]
    slower_classes: tuple[str, ...]
    idle_cards: tuple[str, ...] = ()
    """The changed cards that had no effect, according to the engine's counters."""
    concurrency: int = 1
    is_partial: bool = False
    """Whether only a sample of the workload was timed, because `before` is very slow."""
    blocks: tuple[Block, ...] = Field((), exclude=True)

    @property
    def generation_loss(self) -> float | None:
        """The share of the generation speed that is lost, if that is enough to be a trade-off.

        Concurrent requests share the engine's speed, so only their total time is judged.
        """
        gain = _generation_gain(self.metrics) if self.concurrency == 1 else None
        return 1 - gain.estimate if gain and gain.estimate < MIN_CLASS_GAIN else None


@dataclass(frozen=True)
class Experiment:
    runner: TrialRunner
    workload: Workload
    goal: Goal
    pass_seconds: float
    """Roughly how long one request of each class takes, on both setups together."""
    load_seconds: float
    concurrency: int = 1
    is_partial: bool = False
    """Whether the workload is a small sample, for a baseline that is too slow even to warm up."""
    _first_trials: dict[Setup, Trial] = field(default_factory=dict)

    @property
    def _rounds(self) -> int:
        """The number of rounds in a block. Quick requests get several, to justify the loads."""
        wanted = max(_ENOUGH_BLOCK_SECONDS, self.load_seconds) / self.pass_seconds
        return max(1, min(8, math.floor(wanted + 0.5)))

    @property
    def block_seconds(self) -> float:
        return self._rounds * self.pass_seconds + 2 * self.load_seconds

    def begin_with(self, setup: Setup) -> str | None:
        """Time the setup's part of the first block now. If it fails, return the reason.

        The caller can then use the same load for work that is not timed.
        """
        if setup not in self._first_trials:
            if (trial := self.runner.try_trial(setup, self._plan(0))).failure:
                return trial.failure
            self._first_trials[setup] = trial
        return None

    def run(self, before: Setup, after: Setup, minimum: float = MINIMUM_GAIN) -> Comparison:
        return self.run_against({before: minimum}, after)[before]

    def run_against(self, minimums: Mapping[Setup, float], after: Setup) -> dict[Setup, Comparison]:
        """Compare `after` with each of these setups, given the gain that it needs over each.

        The comparisons share the trials of `after`. If the first finds no gain, the rest are left.
        """
        blocks: dict[Setup, list[Block]] = {before: [] for before in minimums}
        comparisons: dict[Setup, Comparison] = {}
        first, number = next(iter(minimums)), 0
        while undecided := [before for before in minimums if before not in comparisons]:
            # `after` stands between the others, so that it precedes each in half of the blocks.
            position = int(first in undecided)
            setups = [*undecided[:position], after, *undecided[position:]]
            next_look = min(look for look in LOOKS if look > max(number, 2))
            seconds = (
                sum(self._first_trials[setup].seconds for setup in setups)
                if number
                else self.block_seconds
            )
            what = "Confirming on fresh prompts" if position else "Comparing with the defaults"
            self.runner.dialogue.status(
                f"{what}: block {number + 1} of {next_look}",
                (next_look - number) * seconds,
            )
            trials, number = self._block(setups, number), number + 1
            new = trials.pop(position)
            for before, trial in zip(undecided, trials, strict=True):
                _check_same_prompts(block := Block(trial, new))
                blocks[before].append(block)
                # If nobody can be asked to accept a trade-off, a setup that slows a class will be
                # rejected, so more blocks would be wasted.
                veto_is_final = not self.runner.dialogue.can_ask
                if comparison := conclude(
                    blocks[before],
                    self.workload.weights,
                    self.goal,
                    minimums[before],
                    veto_is_final,
                ):
                    how = {"concurrency": self.concurrency, "is_partial": self.is_partial}
                    comparisons[before] = comparison.model_copy(update=how)
            if first in comparisons and comparisons[first].outcome != "improved":
                break
        return comparisons

    def _plan(self, number: int) -> Plan:
        plan = plan_for(self.workload, "confirm", self.concurrency, self._rounds, number)
        return replace(plan, warms_up=not self.is_partial)

    def _block(self, setups: Sequence[Setup], number: int) -> list[Trial]:
        """Return one trial of each setup. One may be listed twice, to race it against itself."""
        plan = self._plan(number)
        if not number:
            early = dict(self._first_trials)
            trials = [
                early.pop(each) if each in early else self.runner.run_together([each], plan)[0]
                for each in setups
            ]
            self._first_trials.update(zip(setups, trials, strict=True))
            return trials
        # The order is reversed in every block, so that drift favours no setup.
        direction = -1 if number % 2 else 1
        if self._fit_together([self._first_trials[setup] for setup in setups]):
            return self.runner.run_together(setups[::direction], plan)[::direction]
        trials = [self.runner.run_together([setup], plan)[0] for setup in setups[::direction]]
        return trials[::direction]

    def _fit_together(self, block: Sequence[Trial]) -> bool:
        """Return whether these trials' setups can be loaded at once with memory to spare.

        Without spare memory, the engine would shrink a later setup to fit beside the first.
        """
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
        """Measure the gain after each setup has kept the machine busy for `warm_seconds`."""
        timed = plan_for(self.workload, "confirm", self.concurrency, rounds=2)
        plan = Plan("sustained", timed.rounds, timed.primers, warm_seconds=warm_seconds)
        block = Block(*(self.runner.run_together([setup], plan)[0] for setup in (before, after)))
        return _block_gain(block, self.workload.weights, self.goal)


def conclude(
    blocks: Sequence[Block],
    weights: Mapping[str, float],
    goal: Goal,
    minimum: float = MINIMUM_GAIN,
    veto_is_final: bool = False,
) -> Comparison | None:
    """Return the comparison, or None if more blocks are needed for a verdict."""
    ratios = [_block_gain(block, weights, goal) for block in blocks]
    if len(blocks) not in LOOKS:
        return None
    figure_pairs = [[figures_by_class(trial, block.before) for trial in block] for block in blocks]
    class_ratios = {
        name: [old[name].seconds / new[name].seconds for old, new in figure_pairs]
        for name in weights
    }
    class_gains = {name: interval(each, _SLOWER_RISK) for name, each in class_ratios.items()}
    proven_slower = [name for name, gain in class_gains.items() if gain.high < _RESOLUTION]
    maybe_slower = [name for name, gain in class_gains.items() if gain.estimate < MIN_CLASS_GAIN]
    decision = decide(ratios, minimum)
    if decision is None and proven_slower and veto_is_final and len(blocks) >= FIRST_FULL_LOOK:
        decision = "retained", interval(ratios, LOOKS[len(blocks)])
    if decision is None:
        return None
    metrics = _contrasts(figure_pairs, weights)
    generation = _generation_gain(metrics)
    loss_in_doubt = (maybe_slower and not proven_slower) or (
        generation and generation.estimate < MIN_CLASS_GAIN and generation.high >= _RESOLUTION
    )
    if decision[0] == "improved" and loss_in_doubt and len(blocks) < max(LOOKS):
        return None
    peaks = [[trial.memory_bytes or 0 for trial in block] for block in blocks]
    if all(map(all, peaks)):
        metrics["peak_memory_bytes"] = _contrast(peaks, more_is_better=False)
    if all(trial.watts for block in blocks for trial in block):
        joules = [
            [
                cost(trial, figures_by_class(trial, block.before), weights, "energy")
                for trial in block
            ]
            for block in blocks
        ]
        metrics["joules"] = _contrast(joules, more_is_better=False)
    return Comparison(
        before=blocks[0].before.setup,
        after=blocks[0].after.setup,
        outcome=decision[0],
        speedup=decision[1],
        ratios=tuple(ratios),
        metrics=metrics,
        classes={name: _contrasts(figure_pairs, {name: 1}) for name in weights},
        slower_classes=tuple(dict.fromkeys(proven_slower + maybe_slower)),
        idle_cards=idle_cards(*zip(*blocks, strict=True)),
        blocks=tuple(blocks),
    )


def _generation_gain(metrics: Mapping[str, Contrast]) -> Interval | None:
    contrast = metrics.get("generation_tokens_per_second")
    return contrast.gain if contrast else None


def _block_gain(block: Block, weights: Mapping[str, float], goal: Goal) -> float:
    require_same_requests(*block)
    old, new = (cost(each, figures_by_class(each, block.before), weights, goal) for each in block)
    return old / new


def _contrasts(
    figure_pairs: Sequence[Sequence[Mapping[str, Figures]]], weights: Mapping[str, float]
) -> dict[str, Contrast]:
    contrasts = {}
    for metric, (value_of, more_is_better) in _METRICS.items():
        # One-token answers have no decode speed.
        names = [
            n
            for n in weights
            if all(value_of(side[n]) > 0 for pair in figure_pairs for side in pair)
        ]
        if names:
            pairs = [
                [
                    weighted_mean({name: value_of(side[name]) for name in names}, weights)
                    for side in pair
                ]
                for pair in figure_pairs
            ]
            contrasts[metric] = _contrast(pairs, more_is_better)
    return contrasts


def _contrast(pairs: Sequence[Sequence[float]], more_is_better: bool) -> Contrast:
    return Contrast(
        before=interval([old for old, _ in pairs]),
        after=interval([new for _, new in pairs]),
        gain=interval([new / old if more_is_better else old / new for old, new in pairs]),
    )


def _check_same_prompts(block: Block) -> None:
    """Fail if the new setup truncated a prompt, which would make it look faster.

    The margin allows for small differences between the builds' chat templates.
    """
    for name, replies in block.before.replies.items():
        for old, new in zip(replies, block.after.replies[name], strict=True):
            if new.prompt_tokens < 0.9 * old.prompt_tokens - 32:
                raise EngineFailure(
                    f"The new setup truncated a prompt from {old.prompt_tokens} tokens to "
                    f"{new.prompt_tokens}."
                )
