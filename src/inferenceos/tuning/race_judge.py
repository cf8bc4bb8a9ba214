"""Compares a candidate's trials with the leader's, during the race."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferenceos.measure.comparison import SLOWER_BELOW
from inferenceos.measure.effect import had_no_effect
from inferenceos.measure.pairing import require_same_requests
from inferenceos.measure.trial import Trial, cost
from inferenceos.prediction.cost import ClassTimings, Objective, generation_gain, generation_penalty
from inferenceos.store import StepOutcome

_GENERATION_NOISE = 0.02


class Judgement(NamedTuple):
    gain: float | None
    outcome: StepOutcome
    detail: str = ""


@dataclass(frozen=True)
class RaceJudge:
    objective: Objective
    projected_timings: Callable[[Trial], ClassTimings]
    start_timings: ClassTimings
    """The projected speeds of the setup that the race started from."""
    concurrency: int

    def compare(
        self, leader: Sequence[Trial], candidate: Sequence[Trial], required_gain: float
    ) -> Judgement:
        """Noise can only slow a trial, so each setup is judged by its fastest one."""
        if failure := next((trial.failure for trial in candidate if trial.failure), None):
            return Judgement(None, StepOutcome.FAILED, failure)
        require_same_requests(*leader, *candidate)
        gain = self._cost(leader) / self._cost(candidate)
        # This is above 1 if the candidate wins back generation speed that the leader had lost, and
        # below 1 if it loses more.
        generation_credit = self._generation_penalty(leader) / self._generation_penalty(candidate)
        if gain * generation_credit < required_gain:
            if gain >= required_gain:
                return Judgement(gain, StepOutcome.SLOWS_A_CLASS, "slows generation")
            is_slower = gain < SLOWER_BELOW
            return Judgement(gain, StepOutcome.SLOWER if is_slower else StepOutcome.NO_GAIN)
        if had_no_effect(leader[0], candidate[0]):
            return Judgement(gain, StepOutcome.NO_EFFECT)
        old, new = self._seconds_by_class(leader), self._seconds_by_class(candidate)
        worst_gain, name = min((old[name] / new[name], name) for name in old)
        if worst_gain * max(1, generation_credit) < SLOWER_BELOW:
            return Judgement(gain, StepOutcome.SLOWS_A_CLASS, f"slows {name}")
        return Judgement(gain, StepOutcome.KEPT)

    def generation_gain(self, trials: Sequence[Trial]) -> float:
        """Return a setup's generation speed, relative to that at the start of the race."""
        if self.concurrency > 1:  # Concurrent requests are judged only by their total time.
            return 1.0
        return max(
            generation_gain(self.start_timings, self.projected_timings(trial)) for trial in trials
        )

    def _generation_penalty(self, trials: Sequence[Trial]) -> float:
        return generation_penalty(self.generation_gain(trials), _GENERATION_NOISE)

    def _cost(self, trials: Sequence[Trial]) -> float:
        weights, goal = self.objective.weights, self.objective.goal
        return min(cost(trial, self.projected_timings(trial), weights, goal) for trial in trials)

    def _seconds_by_class(self, trials: Sequence[Trial]) -> dict[str, float]:
        timings = list(map(self.projected_timings, trials))
        return {name: min(each[name].seconds for each in timings) for name in timings[0]}
