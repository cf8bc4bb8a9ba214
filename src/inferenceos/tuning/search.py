"""Searches for setups that are faster than the baseline, and returns a few finalists.

The search times the workload, simulates speculative decoding, races the other changes, and then
tries the best speculation settings on the race's winner.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from inferenceos.cards import ChosenBy, Situation
from inferenceos.errors import EngineFailure
from inferenceos.measure.pairing import reusable_part
from inferenceos.measure.plan import Plan, longest_turns, plan_for
from inferenceos.measure.trial import Figures, Trial, figures_by_class
from inferenceos.measure.workloads.workload import Pace, Workload
from inferenceos.models import Model
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.prediction.cost import (
    CURVE_SIZES,
    CostModel,
    Curve,
    Objective,
    attention_share,
    batch_overhead_tokens,
)
from inferenceos.prediction.pass_cost import PassCost
from inferenceos.prediction.siblings import PayingSibling
from inferenceos.setup import Setup, changes_text
from inferenceos.store.tune_result import Policy, State
from inferenceos.tuning.gpu_placement import GpuPlacer
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import offered_changes, without_speculation
from inferenceos.tuning.pilot import LARGE_GAIN, fix_large_faults, pace_of, pilot_seconds
from inferenceos.tuning.policy import after_large_gain, policy_for
from inferenceos.tuning.race import Race
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog
from inferenceos.tuning.speculation_forecast import SpeculationForecaster, pass_cost
from inferenceos.tuning.speculation_trials import RankedSetup, SpeculationTrials, plan_seconds

_MAX_ROUNDS = 3
_MIN_RACE_TOKENS, _MIN_RACE_SECONDS = 24, 0.35
_RACE_BATCH_SIZES = (1, 4, 8, 16, 32, 64)
# Confirmation requires a gain of 5%, so a setup that measured well under that is not confirmed.
_WORTH_CONFIRMING = 1.035
# A setup that slows a class is offered only if it beats the best other setup by this factor.
_WORTH_A_TRADE_OFF = 1.15


@dataclass(frozen=True)
class SearchResult:
    finalists: list[Setup]
    """The setups to confirm, best first. The later ones are tried if the first is rejected."""
    pace: Pace
    """The speeds of the best setup that was timed without speculation."""
    pass_cost: PassCost | None = None
    """The model of what it costs to verify draft tokens."""
    bandwidth_share: float | None = None
    """The share of the host's memory bandwidth that decode uses."""
    race_gain: float = 1.0
    """The gain from all changes other than speculation."""
    repaired: Trial | None = None
    """The pilot trial after the large faults were fixed."""
    load_seconds: float | None = None
    """The time of a load once the weights were in the page cache."""


def sized_workload(inputs: TuneInputs, pace: Pace, pass_seconds: float) -> Workload:
    """Return the workload, shortened so that one request of each class fits the time given."""
    # The engine's default slots share one context among all the requests in flight.
    context = inputs.start.context // inputs.options.concurrency
    return inputs.workload.sized(pace, context, pass_seconds / inputs.options.concurrency)


def policy_from_pilot(inputs: TuneInputs, pilot: Trial, state: State) -> Policy:
    """Return the policy, with a time limit that allows for the speed of the pilot trial."""
    effort, time_limit, pace = (
        inputs.options.effort,
        inputs.options.time_limit_seconds,
        pace_of(pilot),
    )
    request_seconds = sized_workload(
        inputs, pace, policy_for(effort, state, time_limit).pass_seconds
    ).pass_seconds(pace)
    return policy_for(effort, state, time_limit, pilot.seconds + request_seconds / 2)


def search_plan(inputs: TuneInputs, workload: Workload, pace: Pace, seconds: float) -> Plan:
    """Plan the search's requests. Each class gets equal time, so quick ones get more prompts."""
    concurrency = inputs.options.concurrency
    seconds_per_class = seconds / len(workload.classes) / concurrency
    rounds = {
        each.name: min(_MAX_ROUNDS, round(seconds_per_class / pace.seconds(*each.token_counts())))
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
    offer_draft: Callable[[PayingSibling | None], Model | None] = lambda _: None,
) -> SearchResult:
    """Search for setups that are faster than the one whose pilot trial is `baseline`.

    `offer_draft` is told which missing draft model would pay, and may fetch it.
    """
    pilot = fix_large_faults(inputs, search_log, baseline)
    pilot_gain = pilot_seconds(baseline) / pilot_seconds(pilot)
    if pilot_gain >= LARGE_GAIN and pilot.setup == inputs.defaults_of(pilot.setup):
        policy = after_large_gain(policy)
    pace = pace_of(pilot)
    workload = sized_workload(inputs, pace, policy.pass_seconds)
    if not search_log.has_time_for(pilot.seconds + workload.pass_seconds(pace)):
        search_log.ran_out_of_time = True
        return SearchResult([pilot.setup] if pilot is not baseline else [], pace, repaired=pilot)
    observation_plan = _observation_plan(inputs, policy, workload, pilot)
    plain_start = without_speculation(pilot.setup)
    observed = _trial_or_raise(
        search_log, plain_start, observation_plan, "Timing the workload's requests"
    )
    objective = Objective(workload.weights, inputs.options.goal)
    situation = situation_of(inputs, observed, observed)
    forecaster = SpeculationForecaster(inputs, search_log, policy, objective, observed, situation)
    forecaster.simulate()
    with search_log.paused():
        fetched = offer_draft(forecaster.paying_sibling())
    if fetched:
        inputs = replace(inputs, drafts=[*inputs.drafts, fetched])
        situation = situation_of(inputs, observed, observed)
        forecaster = replace(forecaster, inputs=inputs, situation=situation)
        search_log.skipped.pop("draft", None)
        forecaster.simulate()

    full_plan = search_plan(inputs, workload, pace, policy.pass_seconds)
    costs = cost_model(inputs, objective, situation, figures_by_class(observed, observed))
    may_speculate = forecaster.has_candidates(observed)
    speculation_seconds = 2 * plan_seconds(full_plan, observed) if may_speculate else 0
    # Speculation can pay on one kind of engine and not on another.
    with_curve = forecaster.predicts_gain or len({build.kind for build in inputs.builds}) > 1
    race = Race(
        inputs,
        search_log,
        policy,
        _race_plan(full_plan, observed, with_curve),
        replace(costs, speeds=forecaster.projected_speeds(observed)),
        placer,
        lambda trial: situation_of(inputs, trial, observed),
        forecaster.projected_speeds,
        reserve_seconds=speculation_seconds,
        hints=hints.with_findings_of(observed, inputs),
    )
    best, plain_trial = race.run(observed, observation_plan), race.leader_trials[0]
    choices = [RankedSetup(best, 1.0)]
    if may_speculate or forecaster.has_candidates(plain_trial) or pilot.setup != observed.setup:
        # Speculation is compared with a trial of the race's winner on full-length answers.
        plain_trial = observed
        reference = reusable_part(full_plan, observed, observation_plan, workload.is_users_own)
        if best != observed.setup or not reference:
            plan = replace(full_plan, batch_sizes=CURVE_SIZES)
            timed = _trial_or_raise(search_log, best, plan, "Timing the fastest setup so far")
            plain_trial = observed if best == observed.setup else timed
            reference = reusable_part(full_plan, timed, plan, workload.is_users_own)
        assert reference
        speculation = SpeculationTrials(forecaster, plain_trial, reference, full_plan, placer)
        choices = speculation.choices(pilot.setup)
    # The total gain without speculation is the race's, times that of fixing the large faults.
    gain = race.gain * pilot_gain
    finalists = [
        setup for setup, speculation_gain in choices if gain * speculation_gain >= _WORTH_CONFIRMING
    ]
    trade_off_setups = _trade_off_finalists(race, choices[0], search_log)
    curve_trial = plain_trial if plain_trial.batch_seconds else observed
    return SearchResult(
        trade_off_setups + finalists,
        pace_of(plain_trial),
        pass_cost(curve_trial, situation),
        costs.bandwidth_share,
        gain,
        pilot,
        observed.load_seconds,
    )


def _observation_plan(inputs: TuneInputs, policy: Policy, workload: Workload, pilot: Trial) -> Plan:
    """Plan the first trial of the workload. It is longer if speculation will be simulated."""
    situation = inputs.situation(pilot.setup, pilot.loaded, 0)
    speculation_offers = offered_changes(
        situation, inputs.options.skipped_cards, ChosenBy.SIMULATION
    ).changes
    plan = search_plan(
        inputs, workload, pace_of(pilot), policy.pass_seconds * (2 if speculation_offers else 0.5)
    )
    sizes = CURVE_SIZES if speculation_offers else (1, max(CURVE_SIZES))
    return replace(
        plan,
        purpose="observe",
        batch_sizes=sizes,
        transcribe=True,
        must_fit=longest_turns(workload),
    )


def _trade_off_finalists(race: Race, winner: RankedSetup, search_log: SearchLog) -> list[Setup]:
    """Return a setup that slows a class but is much faster overall, if the user can be asked."""
    setup = max(race.trade_offs, key=race.trade_offs.__getitem__, default=None)
    if setup is None or race.trade_offs[setup] < _WORTH_A_TRADE_OFF * race.gain * winner.gain:
        return []
    can_ask = search_log.runner.dialogue.can_ask
    search_log.note(
        f"{changes_text(dict(setup.settings))} looks {race.trade_offs[setup]:.2f} times as fast "
        "overall, but slows generation or a class of requests."
        f"{'' if can_ask else ' Run the tune in a terminal to be asked about it.'}"
    )
    return [setup] if can_ask else []


def situation_of(inputs: TuneInputs, trial: Trial, observed: Trial) -> Situation:
    """Return the situation of `trial`, with the prompt sizes and batch costs of `observed`."""
    speeds = figures_by_class(observed, observed)
    longest = max(reply.prompt_tokens for each in observed.replies.values() for reply in each)
    curve = Curve(observed.batch_seconds)
    micro_batch = observed.loaded.micro_batch or DEFAULT_MICRO_BATCH
    return replace(
        inputs.situation(trial.setup, trial.loaded, longest, 1 / pace_of(trial).generating),
        batch_overhead_tokens=batch_overhead_tokens(curve, speeds, micro_batch),
        attention_share=attention_share(curve, speeds),
    )


def cost_model(
    inputs: TuneInputs, objective: Objective, situation: Situation, speeds: Mapping[str, Figures]
) -> CostModel:
    bandwidth = None if situation.uses_gpu else inputs.bandwidth
    return CostModel(objective, speeds, inputs.model.bytes_per_token, bandwidth)


def _race_plan(full_plan: Plan, observed: Trial, with_curve: bool) -> Plan:
    """Shorten the plan's answers for the race.

    Without speculation every token takes about the same time to decode, so timing a few tokens is
    enough to predict the whole answer's time.
    """
    seconds = max(_MIN_RACE_SECONDS, (observed.load_seconds or 0) / len(full_plan.rounds))
    tokens = max(_MIN_RACE_TOKENS, round(pace_of(observed).generating * seconds) // 16 * 16)
    return replace(
        full_plan.shortened(tokens),
        purpose="race",
        batch_sizes=_RACE_BATCH_SIZES if with_curve else (),
    )


def _trial_or_raise(search_log: SearchLog, setup: Setup, plan: Plan, title: str) -> Trial:
    trial = search_log.trial(setup, plan, title)
    if trial.failure:
        raise EngineFailure(f"A setup that had loaded failed on the workload. {trial.failure}")
    return trial
