"""Times the best simulated speculation settings on the real engine."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from inferenceos.errors import Unsupported
from inferenceos.measure.comparison import SLOWER_BELOW
from inferenceos.measure.effect import had_no_effect
from inferenceos.measure.pairing import require_same_requests
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial, cost, figures_by_class
from inferenceos.prediction.cost import worst_class
from inferenceos.prediction.pass_cost import Forecast
from inferenceos.setup import Setup, Value, changes_text
from inferenceos.store import Step, StepOutcome
from inferenceos.tuning.gpu_placement import GpuPlacer
from inferenceos.tuning.offers import applied, without_speculation
from inferenceos.tuning.pilot import load_limit
from inferenceos.tuning.speculation_forecast import SpeculationForecaster

# Confirmation also gets a cautious speculation setting, in case the fastest one is rejected. Its
# predicted gain must be at least this in every class.
_CAUTIOUS_CLASS_GAIN = 0.992
# A trial has only a request or two of each class, so only a large loss is more than noise.
_CLEAR_CLASS_LOSS = SLOWER_BELOW**3
_CLEAR_LEAD = 1.02  # A setting must beat another by this factor to be preferred.
# Up to `Policy.speculation_trials` plus this many simulated settings are timed, in case the first
# ones gain less than was predicted.
_EXTRA_TRIALS = 2


class RankedSetup(NamedTuple):
    setup: Setup
    gain: float


@dataclass(frozen=True)
class SpeculationTrials:
    forecaster: SpeculationForecaster
    plain_trial: Trial
    """A trial of the best setup without speculation. The forecasts are based on it."""
    reference: Trial
    """That setup on exactly the requests of `plan`. The trials here are compared with it."""
    plan: Plan
    placer: GpuPlacer
    _trials: dict[Setup, Trial] = field(default_factory=dict)

    def choices(self, before_race: Setup) -> list[RankedSetup]:
        """Return up to three setups for confirmation, best first.

        The first has the fastest speculation settings, if any were a gain. The last has no
        speculation. Between them may be cautious settings that are predicted to slow no class.

        `before_race` is the setup that entered the race, with any speculation settings that the
        user already had. Each gain is relative to the race's winner with those existing settings.
        """
        policy, plain_setup = self.forecaster.policy, self.plain_trial.setup
        forecasts = list(self._runnable_forecasts())
        gains: dict[Setup, float] = {}
        max_trials = policy.speculation_trials + _EXTRA_TRIALS
        for setup, forecast in _best_per_method(forecasts)[:max_trials]:
            # The settings come in order of their forecasts, so the first usually wins. The next is
            # tried only if the best gain so far is less than halfway to that next one's forecast,
            # on a log scale: under 1.2 for a forecast of 1.44.
            halfway_to_forecast = forecast.gain**0.5
            if policy.tries_everything or max(gains.values(), default=0) < halfway_to_forecast:
                gains[setup] = self._measure_gain(setup, forecast)
        # Settings that cannot be simulated are timed together with the best forecast's n-grams.
        ngram = {"ngram": best} if forecasts and (best := forecasts[0][0].get("ngram")) else {}
        for changes in self.forecaster.not_simulated(self.plain_trial)[: policy.speculation_trials]:
            if candidate := self._setup_with({**ngram, **changes}):
                gains[candidate] = self._measure_gain(candidate)
        existing_settings = {
            key: value
            for key, value in before_race.settings
            if without_speculation(before_race).get(key) is None
        }
        with_existing = self._setup_with(existing_settings) or plain_setup
        if with_existing == plain_setup:
            gains[with_existing] = 1.0
        elif with_existing not in gains and self._has_time_for_a_trial():
            gains[with_existing] = self._measure_gain(with_existing)
        elif with_existing not in gains:
            # There is no time to measure the existing settings. They are assumed to be a gain, and
            # as good as the best, so that they win the tie below.
            gains[with_existing] = max([_CLEAR_LEAD, *gains.values()])
        # The existing speculation settings win a tie.
        best_setup = max(
            gains, key=lambda setup: gains[setup] * (_CLEAR_LEAD if setup == with_existing else 1)
        )
        cautious = [
            (setup, each.gain)
            for setup, each in forecasts
            if each.worst_class_gain >= _CAUTIOUS_CLASS_GAIN and setup not in gains
        ]
        ranked = [(best_setup, gains[best_setup])] if gains[best_setup] > 1 else []
        ranked += cautious[:1] if ranked and with_existing == plain_setup else []
        # If the existing settings failed their trial, count them as a clear loss.
        existing_gain = gains[with_existing] or _CLEAR_CLASS_LOSS
        # A draft model takes GPU memory, so the main model's placement may have to shrink.
        fitted = [
            (setup if setup == before_race else self.placer.fitted(setup), gain)
            for setup, gain in ranked
        ]
        return [
            RankedSetup(setup, gain / existing_gain)
            for setup, gain in (*fitted, (plain_setup, 1.0))
        ]

    def measured_lead(self, setup: Setup, other: Setup) -> float | None:
        """Return the gain of `setup` over `other`, 0 if one fails, or None if there is no time."""
        objective, costs = self.forecaster.objective, []
        for each in (setup, other):
            if not (self.placer.fitted(each) in self._trials or self._has_time_for_a_trial()):
                return None
            if (trial := self._trial(each)).failure:
                return 0.0
            timings = figures_by_class(trial, lengths_from=self.reference)
            costs.append(cost(trial, timings, objective.weights, objective.goal))
        return costs[1] / costs[0]

    def _trial(self, setup: Setup) -> Trial:
        """Time the setup on the requests of `plan`, unless that has been done."""
        reference, fitted = self.reference, self.placer.fitted(setup)
        if fitted not in self._trials:
            limits = dict.fromkeys(reference.replies, 3 * reference.seconds)
            plan = replace(self.plan, limits=limits, load_limit=load_limit(reference))
            title = f"Trying {changes_text(setup.changes_from(reference.setup))}"
            self._trials[fitted] = self.forecaster.search_log.run_trial(fitted, plan, title)
            require_same_requests(reference, self._trials[fitted])
        return self._trials[fitted]

    def _setup_with(self, changes: Mapping[str, Value]) -> Setup | None:
        """Add the changes to the setup without speculation, or return None if unsupported."""
        with contextlib.suppress(Unsupported):
            situation = replace(self.forecaster.situation, setup=self.plain_trial.setup)
            return applied(situation, changes)
        return None

    def _runnable_forecasts(self) -> Iterator[tuple[Setup, Forecast]]:
        for forecast in self.forecaster.forecasts(self.plain_trial):
            if setup := self._setup_with(forecast.speculation.changes):
                yield setup, forecast

    def _has_time_for_a_trial(self) -> bool:
        return self.forecaster.search_log.has_time_for(plan_seconds(self.plan, self.reference))

    def _measure_gain(self, setup: Setup, forecast: Forecast | None = None) -> float:
        """Return the setup's expected gain over no speculation, or 0 if it must not be used."""
        search_log, objective = self.forecaster.search_log, self.forecaster.objective
        reference = self.reference
        changes = setup.changes_from(reference.setup)
        if not self._has_time_for_a_trial():
            if forecast:
                return forecast.gain  # Confirmation will measure it.
            search_log.ran_out_of_time = True
            search_log.skip_all(dict.fromkeys(changes, "no time was left"))
            return 0.0
        trial = self._trial(setup)
        why = "the simulation predicts a gain" if forecast else "only a trial can judge it"
        if trial.failure:
            search_log.record(
                Step(
                    changes=changes,
                    why=why,
                    outcome=StepOutcome.FAILED,
                    detail=trial.failure,
                    predicted=forecast.gain if forecast else None,
                )
            )
            return 0.0
        before, after = figures_by_class(reference), figures_by_class(trial, lengths_from=reference)
        gain = objective.seconds(before) / objective.seconds(after)
        worst_gain, name = worst_class(before, after)
        predicted_gain = predicted_acceptance = None
        if forecast:
            same_prompts = self.forecaster.forecast_for(forecast.speculation.changes, reference)
            predicted_gain = same_prompts.gain
            predicted_acceptance = same_prompts.speculation.acceptance
        replies = [reply for each in trial.replies.values() for reply in each]
        drafted = sum(reply.drafted for reply in replies)
        if worst_gain < _CLEAR_CLASS_LOSS:
            outcome = StepOutcome.SLOWS_A_CLASS
        elif had_no_effect(reference, trial):
            outcome = StepOutcome.NO_EFFECT
        else:
            outcome = StepOutcome.FASTER if gain > 1 else StepOutcome.NO_GAIN
        search_log.record(
            Step(
                changes=changes,
                why=why,
                outcome=outcome,
                detail=f"slows {name}" if outcome == StepOutcome.SLOWS_A_CLASS else "",
                predicted=predicted_gain,
                measured=gain,
                predicted_acceptance=predicted_acceptance,
                measured_acceptance=sum(r.accepted for r in replies) / drafted if drafted else None,
            )
        )
        # The forecast covers more prompts than the trial. Correct it by the ratio of the measured
        # gain to the predicted gain on the trial's prompts.
        expected = forecast.gain * gain / predicted_gain if forecast and predicted_gain else gain
        return expected if outcome in (StepOutcome.FASTER, StepOutcome.NO_GAIN) else 0.0


def plan_seconds(plan: Plan, trial: Trial) -> float:
    """Estimate how long a trial of `plan` takes, from an earlier trial of the same prompts."""
    replies = (each[: len(plan.turns(name))] for name, each in trial.replies.items())
    return (trial.load_seconds or 0) + sum(reply.seconds for each in replies for reply in each)


def _best_per_method(forecasts: list[tuple[Setup, Forecast]]) -> list[tuple[Setup, Forecast]]:
    """Keep the best forecast of each combination of methods, since the rest differ little."""
    best: dict[object, tuple[Setup, Forecast]] = {}
    for setup, each in forecasts:
        best.setdefault((each.speculation.methods, each.speculation.draft is None), (setup, each))
    return list(best.values())
