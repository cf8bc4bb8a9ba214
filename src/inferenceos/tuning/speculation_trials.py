"""Checks the simulation's favourites on the real engine, which has the last word."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from inferenceos.errors import Unsupported
from inferenceos.measure.effect import had_no_effect
from inferenceos.measure.experiment import CLASS_LOSS
from inferenceos.measure.pairing import require_same_requests
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial, figures_by_class
from inferenceos.prediction.cost import worst_class
from inferenceos.prediction.speculation import Forecast
from inferenceos.setup import Setup, Value, changes_text
from inferenceos.store import Step, StepOutcome
from inferenceos.tuning.gpu_placement import GpuPlacer
from inferenceos.tuning.offers import applied, without_speculation
from inferenceos.tuning.pilot import load_limit
from inferenceos.tuning.speculation_forecast import SpeculationForecaster

_CAUTIOUS = 0.992
_PLAIN_LOSS = CLASS_LOSS**3  # A request or two of a class are noisy.
_TIE = 1.02
_SECOND_CHANCES = 2


class RankedSetup(NamedTuple):
    setup: Setup
    gain: float


@dataclass(frozen=True)
class SpeculationTrials:
    forecaster: SpeculationForecaster
    plain: Trial
    """The best setup with no speculation, on the prompts of `plan` or more."""
    rival: Trial
    """The same setup on exactly the requests of `plan`."""
    plan: Plan
    placer: GpuPlacer

    def choices(self, current: Setup) -> list[RankedSetup]:
        """The best, a more cautious one, and none; with gains over `current`'s speculation."""
        policy, plain = self.forecaster.policy, self.plain.setup
        forecasts = list(self._runnable())
        gains: dict[Setup, float] = {}
        for setup, forecast in _unlike(forecasts)[: policy.speculation_trials + _SECOND_CHANCES]:
            # The next is worth a load only if it promises more than those before have delivered.
            if policy.tries_everything or forecast.gain > _TIE * max(gains.values(), default=0):
                gains[setup] = self._gain(setup, forecast)
        lookup = {"ngram": best} if forecasts and (best := forecasts[0][0].get("ngram")) else {}
        for changes in self.forecaster.untold[: policy.speculation_trials]:
            if untold := self._with({**lookup, **changes}):
                gains[untold] = self._gain(untold)
        present = {
            key: value
            for key, value in current.settings
            if without_speculation(current).get(key) is None
        }
        own = self._with(present) or plain
        if own not in gains:
            gains[own] = 1.0 if own == plain else self._gain(own)
        best_setup = max(gains, key=lambda setup: gains[setup] * (_TIE if setup == own else 1))
        cautious = [
            (setup, each.gain)
            for setup, each in forecasts
            if each.worst >= _CAUTIOUS and setup not in gains
        ]
        ranked = [(best_setup, gains[best_setup])] if gains[best_setup] > 1 else []
        ranked += cautious[:1] if ranked and own == plain else []
        now = gains[own] or _PLAIN_LOSS
        # A draft model takes GPU memory from the weights.
        fitted = [
            (setup if setup == current else self.placer.fitted(setup), gain)
            for setup, gain in ranked
        ]
        return [RankedSetup(setup, gain / now) for setup, gain in (*fitted, (plain, 1.0))]

    def _with(self, changes: Mapping[str, Value]) -> Setup | None:
        with contextlib.suppress(Unsupported):
            return applied(replace(self.forecaster.situation, setup=self.plain.setup), changes)
        return None

    def _runnable(self) -> Iterator[tuple[Setup, Forecast]]:
        for forecast in self.forecaster.forecasts(self.plain):
            if setup := self._with(forecast.speculation.changes):
                yield setup, forecast

    def _gain(self, setup: Setup, forecast: Forecast | None = None) -> float:
        """The gain to expect over no speculation; 0 if the setting is not to be used."""
        search_log, objective = self.forecaster.search_log, self.forecaster.objective
        plain = self.rival
        if not search_log.affords(plan_seconds(self.plan, plain)):
            return forecast.gain if forecast else 0.0  # Confirmation will judge it.
        changes = setup.changes_from(plain.setup)
        limits = dict.fromkeys(plain.replies, 3 * plain.seconds)
        plan = replace(self.plan, limits=limits, load_limit=load_limit(plain))
        trial = search_log.trial(self.placer.fitted(setup), plan, f"Trying {changes_text(changes)}")
        why = "the simulation's choice" if forecast else "only a trial can judge it"
        if trial.failure:
            search_log.record(
                Step(
                    changes=changes,
                    why=why,
                    outcome=StepOutcome.FAILED,
                    verdict=trial.failure,
                    predicted=forecast.gain if forecast else None,
                )
            )
            return 0.0
        require_same_requests(plain, trial)
        before, after = figures_by_class(plain, plain), figures_by_class(trial, plain)
        gain = objective.seconds(before) / objective.seconds(after)
        worst, name = worst_class(before, after)
        here = (
            self.forecaster.forecast_for(forecast.speculation.changes, plain) if forecast else None
        )
        replies = [reply for each in trial.replies.values() for reply in each]
        drafted = sum(reply.drafted for reply in replies)
        if worst < _PLAIN_LOSS:
            outcome = StepOutcome.SLOWS_A_CLASS
        elif had_no_effect(plain, trial):
            outcome = StepOutcome.NO_EFFECT
        else:
            outcome = StepOutcome.FASTER if gain > 1 else StepOutcome.NO_GAIN
        search_log.record(
            Step(
                changes=changes,
                why=why,
                outcome=outcome,
                verdict=f"slows {name}" if outcome == StepOutcome.SLOWS_A_CLASS else "",
                predicted=here.gain if here else None,
                measured=gain,
                predicted_acceptance=here.speculation.acceptance if here else None,
                measured_acceptance=sum(r.accepted for r in replies) / drafted if drafted else None,
            )
        )
        # The simulation saw more prompts; the trial shows how far off it was on these.
        expected = forecast.gain * gain / here.gain if forecast and here else gain
        return expected if outcome in (StepOutcome.FASTER, StepOutcome.NO_GAIN) else 0.0


def plan_seconds(plan: Plan, like: Trial) -> float:
    replies = (each[: len(plan.turns(name))] for name, each in like.replies.items())
    return (like.load_seconds or 0) + sum(reply.seconds for each in replies for reply in each)


def _unlike(forecasts: list[tuple[Setup, Forecast]]) -> list[tuple[Setup, Forecast]]:
    """The best of each mix of methods: a second load is wasted on a near twin."""
    best: dict[object, tuple[Setup, Forecast]] = {}
    for setup, each in forecasts:
        best.setdefault((each.speculation.methods, each.speculation.draft is None), (setup, each))
    return list(best.values())
