"""Observe, predict, race, and choose speculation: from a baseline to a few finalists."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from inferenceos.cards import ChosenBy, Situation
from inferenceos.errors import EngineFailure
from inferenceos.measure.pairing import part_for
from inferenceos.measure.plan import Plan, longest_turns, plan_for
from inferenceos.measure.trial import Figures, Trial, figures_by_class
from inferenceos.measure.workloads.workload import Pace, Workload
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.prediction.cost import (
    CURVE_SIZES,
    CostModel,
    Curve,
    Objective,
    attention_share,
    batch_overhead_tokens,
)
from inferenceos.prediction.speculation import PassCost
from inferenceos.setup import Setup, changes_text
from inferenceos.store.tune_result import Policy, State
from inferenceos.tuning.gpu_placement import GpuPlacer
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import offered_changes, without_speculation
from inferenceos.tuning.pilot import fix_large_faults, pace_of, pilot_seconds
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.race import Race
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog
from inferenceos.tuning.speculation_forecast import SpeculationForecaster, pass_cost
from inferenceos.tuning.speculation_trials import RankedSetup, SpeculationTrials, plan_seconds

_MOST_ROUNDS = 3
_RACE_TOKENS, _RACE_SECONDS = 24, 0.35
_RACE_CURVE = (1, 4, 8, 16, 32, 64)
# Confirmation needs 5%; a finalist that the search puts well under that is not worth its time.
_WORTH_CONFIRMING = 1.035
_WORTH_A_TRADE = 1.15


@dataclass(frozen=True)
class SearchResult:
    finalists: list[Setup]
    """The best first; the others stand by in case it is vetoed."""
    pace: Pace
    """Of the best setup that was timed with no speculation."""
    pass_cost: PassCost | None = None
    bandwidth_share: float | None = None
    race_gain: float = 1.0
    """From the changes other than speculation."""


def sized(inputs: TuneInputs, pace: Pace, pass_seconds: float) -> Workload:
    # The engine's default slots share one context among all the requests in flight.
    context = inputs.start.context // inputs.options.concurrency
    return inputs.workload.sized(pace, context, pass_seconds / inputs.options.concurrency)


def policy_after(inputs: TuneInputs, pilot: Trial, state: State) -> Policy:
    """The pilot shows how long a trial of the real requests will take."""
    effort, time, pace = inputs.options.effort, inputs.options.time_limit_seconds, pace_of(pilot)
    requests = sized(inputs, pace, policy_for(effort, state, time).pass_seconds).pass_seconds(pace)
    return policy_for(effort, state, time, pilot.seconds + requests / 2)


def search_plan(inputs: TuneInputs, workload: Workload, pace: Pace, seconds: float) -> Plan:
    """Each class gets an equal share of the time, so the quick ones are seen on more prompts."""
    concurrency = inputs.options.concurrency
    share = seconds / len(workload.classes) / concurrency
    rounds = {
        each.name: min(_MOST_ROUNDS, round(share / pace.seconds(*each.token_counts())))
        for each in workload.classes
    }
    return plan_for(workload, "search", concurrency, rounds)


def search(
    inputs: TuneInputs,
    search_log: SearchLog,
    policy: Policy,
    baseline: Trial,
    placer: GpuPlacer,
    hints: SearchHints,
) -> SearchResult:
    pilot = fix_large_faults(inputs, search_log, baseline)
    pace = pace_of(pilot)
    workload = sized(inputs, pace, policy.pass_seconds)
    if not search_log.affords(pilot.seconds + workload.pass_seconds(pace)):
        search_log.ran_out = True
        return SearchResult([pilot.setup] if pilot is not baseline else [], pace)
    observing = _observation_plan(inputs, policy, workload, pilot)
    plain_start = without_speculation(pilot.setup)
    observed = _must_run(search_log, plain_start, observing, "Observing real requests")
    objective = Objective(workload.weights, inputs.options.goal)
    situation = situation_of(inputs, observed, observed)
    forecaster = SpeculationForecaster(inputs, search_log, policy, objective, observed, situation)
    forecaster.simulate()

    check = search_plan(inputs, workload, pace, policy.pass_seconds)
    costs = cost_model(inputs, objective, situation, figures_by_class(observed, observed))
    race = Race(
        inputs,
        search_log,
        policy,
        _race_plan(check, observed, with_curve=forecaster.pays),
        replace(costs, shape=forecaster.outlook(observed)),
        placer,
        lambda trial: situation_of(inputs, trial, observed),
        forecaster.outlook,
        reserve_seconds=forecaster.has_trials * 2 * plan_seconds(check, observed),
        hints=hints.with_findings_of(observed, inputs),
    )
    best, plain = race.run(observed, observing), race.leaders[0]
    choices = [RankedSetup(best, 1.0)]
    if forecaster.has_trials or pilot.setup != observed.setup:
        plain = observed
        rival = part_for(check, observed, observing, workload.is_users_own)
        if best != observed.setup or not rival:
            plan = replace(check, batch_sizes=CURVE_SIZES)
            timed = _must_run(search_log, best, plan, "Timing the leader")
            plain = observed if best == observed.setup else timed
            rival = part_for(check, timed, plan, workload.is_users_own)
        assert rival
        choices = SpeculationTrials(forecaster, plain, rival, check, placer).choices(pilot.setup)
    gain = race.gain * pilot_seconds(baseline) / pilot_seconds(pilot)
    finalists = [setup for setup, more in choices if gain * more >= _WORTH_CONFIRMING]
    traded = _trade_off(race, choices[0], search_log)
    measured = plain if plain.batch_seconds else observed
    return SearchResult(
        traded + finalists,
        pace_of(plain),
        pass_cost(measured, situation),
        costs.bandwidth_share,
        gain,
    )


def _observation_plan(inputs: TuneInputs, policy: Policy, workload: Workload, pilot: Trial) -> Plan:
    """Simulation needs more text than timing does."""
    situation = inputs.situation(pilot.setup, pilot.loaded, 0)
    simulates = offered_changes(
        situation, inputs.options.skipped_cards, ChosenBy.SIMULATION
    ).changes
    plan = search_plan(
        inputs, workload, pace_of(pilot), policy.pass_seconds * (2 if simulates else 0.5)
    )
    sizes = CURVE_SIZES if simulates else (1, max(CURVE_SIZES))
    return replace(
        plan,
        purpose="observe",
        batch_sizes=sizes,
        transcribe=True,
        must_fit=longest_turns(workload),
    )


def _trade_off(race: Race, winner: RankedSetup, search_log: SearchLog) -> list[Setup]:
    """A setup that slows a class but is well ahead overall, if anyone is there to take it."""
    setup = max(race.trade_offs, key=race.trade_offs.__getitem__, default=None)
    if setup is None or race.trade_offs[setup] < _WORTH_A_TRADE * race.gain * winner.gain:
        return []
    can_ask = search_log.runner.dialogue.can_ask
    search_log.note(
        f"{changes_text(dict(setup.settings))} looks {race.trade_offs[setup]:.2f} times as fast "
        f"overall, but slows a class.{'' if can_ask else ' Run in a terminal to be offered it.'}"
    )
    return [setup] if can_ask else []


def situation_of(inputs: TuneInputs, trial: Trial, observed: Trial) -> Situation:
    shape = figures_by_class(observed, observed)
    longest = max(reply.prompt_tokens for each in observed.replies.values() for reply in each)
    curve, micro_batch = (
        Curve(observed.batch_seconds),
        observed.loaded.micro_batch or DEFAULT_MICRO_BATCH,
    )
    return replace(
        inputs.situation(trial.setup, trial.loaded, longest, 1 / pace_of(trial).generating),
        batch_overhead_tokens=batch_overhead_tokens(curve, shape, micro_batch),
        attention_share=attention_share(curve, shape),
    )


def cost_model(
    inputs: TuneInputs, objective: Objective, situation: Situation, shape: Mapping[str, Figures]
) -> CostModel:
    bandwidth = None if situation.uses_gpu else inputs.bandwidth
    return CostModel(objective, shape, inputs.model.bytes_per_token, bandwidth)


def _race_plan(check: Plan, observed: Trial, with_curve: bool) -> Plan:
    """Without speculation every token costs the same, so a few stand for the whole answer."""
    seconds = max(_RACE_SECONDS, (observed.load_seconds or 0) / len(check.rounds))
    tokens = max(_RACE_TOKENS, round(pace_of(observed).generating * seconds) // 16 * 16)
    return replace(
        check.shortened(tokens), purpose="race", batch_sizes=_RACE_CURVE if with_curve else ()
    )


def _must_run(search_log: SearchLog, setup: Setup, plan: Plan, title: str) -> Trial:
    trial = search_log.trial(setup, plan, title)
    if trial.failure:
        raise EngineFailure(f"A setup that had loaded failed on the workload. {trial.failure}")
    return trial
