"""Compares two setups in alternating trials, until there is a verdict on their speed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from inferenceos.errors import EngineFailure
from inferenceos.machine import host
from inferenceos.measure.comparison import Block, Comparison, Criteria, block_gain, conclude
from inferenceos.measure.plan import Plan, plan_for
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.statistics import (
    LOOKS,
    MIN_CONFIRMED_GAIN,
)
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.workload import Workload
from inferenceos.options import Goal
from inferenceos.setup import Setup
from inferenceos.units import GIB

# Both setups are loaded at once only if this much memory stays free.
_SPARE_BYTES = 2 * GIB
_ENOUGH_BLOCK_SECONDS = 3.0


@dataclass(frozen=True)
class Experiment:
    runner: TrialRunner
    workload: Workload
    goal: Goal
    pass_seconds: float
    """Roughly how long one task of each class takes, on both setups together."""
    load_seconds: float
    """The time to load one setup, with its warm-up if there is one."""
    concurrency: int = 1
    is_partial: bool = False
    """Whether only a sample is timed, with no warm-up, because the baseline is very slow."""
    _first_trials: dict[Setup, Trial] = field(default_factory=dict)

    @property
    def _rounds(self) -> int:
        """The number of rounds in a block. Quick requests get several, to justify the loads."""
        wanted = max(_ENOUGH_BLOCK_SECONDS, self.load_seconds) / self.pass_seconds
        # A workload file may hold only two rounds of confirmation requests. With one round in each
        # block, the blocks would alternate between them, and the difference between the two rounds'
        # gains would look like noise. So every block sends both.
        distinct_rounds = (
            max(each.distinct["confirm"] for each in self.workload.classes) // self.concurrency
        )
        at_least = 2 if distinct_rounds == 2 and not self.is_partial else 1
        return max(at_least, min(8, math.floor(wanted + 0.5)))

    @property
    def block_seconds(self) -> float:
        return self._rounds * self.pass_seconds + 2 * self.load_seconds

    def time_first_block(self, setup: Setup) -> str | None:
        """Time the setup's part of the first block now. If it fails, return the reason.

        The caller can then use the same load for work that is not timed.
        """
        if setup not in self._first_trials:
            if (trial := self.runner.try_trial(setup, self._plan(0))).failure:
                return trial.failure
            self._first_trials[setup] = trial
        return None

    def run(self, before: Setup, after: Setup, minimum: float = MIN_CONFIRMED_GAIN) -> Comparison:
        return self.run_against({before: minimum}, after)[before]

    def run_against(self, minimums: Mapping[Setup, float], after: Setup) -> dict[Setup, Comparison]:
        """Compare `after` with several setups in the same blocks.

        `minimums` holds the gain that it needs over each, with the baseline first. If it does not
        beat the baseline, the other comparisons are dropped.
        """
        blocks: dict[Setup, list[Block]] = {before: [] for before in minimums}
        comparisons: dict[Setup, Comparison] = {}
        baseline, number = next(iter(minimums)), 0
        while undecided := [before for before in minimums if before not in comparisons]:
            # The order is: baseline, `after`, defaults. It is reversed in every other block, so
            # `after` runs before each of them in half of the blocks.
            position = 1 if baseline in undecided else 0
            setups = [*undecided[:position], after, *undecided[position:]]
            self._announce_block(number, setups, has_baseline=baseline in undecided)
            trials, number = self._block(setups, number), number + 1
            new = trials.pop(position)
            for before, old in zip(undecided, trials, strict=True):
                _check_same_prompts(block := Block(old, new))
                blocks[before].append(block)
                criteria = self._criteria(minimums[before])
                if comparison := conclude(blocks[before], criteria, self.is_partial):
                    comparisons[before] = comparison
            if baseline in comparisons and comparisons[baseline].outcome != "improved":
                break
        return comparisons

    def _criteria(self, minimum_gain: float) -> Criteria:
        unattended = not self.runner.dialogue.can_ask
        return Criteria(
            self.workload.weights, self.goal, minimum_gain, self.concurrency, unattended
        )

    def _announce_block(self, number: int, setups: Sequence[Setup], has_baseline: bool) -> None:
        # The total that is shown is the next number of blocks at which the experiment may end. It
        # rarely ends after two, so the first total shown is three.
        total = min(look for look in LOOKS if look > max(number, min(LOOKS)))
        seconds = (
            sum(self._first_trials[setup].seconds for setup in setups)
            if number
            else self.block_seconds
        )
        what = "Confirming on fresh prompts" if has_baseline else "Comparing with the defaults"
        self.runner.dialogue.status(
            f"{what}: block {number + 1} of {total}", (total - number) * seconds
        )

    def _plan(self, number: int) -> Plan:
        plan = plan_for(self.workload, "confirm", self.concurrency, self._rounds, number)
        return replace(plan, warms_up=not self.is_partial)

    def _block(self, setups: Sequence[Setup], number: int) -> list[Trial]:
        """Return one trial of each setup. A setup may be listed twice, for an A/A test."""
        plan = self._plan(number)
        if not number:
            # These are loaded one at a time, since their memory use is not yet known.
            begun = dict(self._first_trials)
            trials = [
                begun.pop(each) if each in begun else self.runner.run_together([each], plan)[0]
                for each in setups
            ]
            self._first_trials.update(zip(setups, trials, strict=True))
            return trials
        # Odd-numbered blocks run in reverse order, so that drift favours no setup.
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
        return block_gain(block, self.workload.weights, self.goal)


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
