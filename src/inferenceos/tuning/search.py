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
from inferenceos.prediction.siblings import DraftToDownload
from inferenceos.setup import Setup
from inferenceos.store.tune_result import Policy, State
from inferenceos.tuning.gpu_placement import GpuPlacer
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.offers import offered_changes, without_speculation
from inferenceos.tuning.pilot import LARGE_GAIN, fix_large_faults, pace_of, pilot_request_seconds
from inferenceos.tuning.policy import after_large_gain, policy_for
from inferenceos.tuning.race import Race
from inferenceos.tuning.race_candidates import RaceCandidates
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog
from inferenceos.tuning.speculation_forecast import SpeculationForecaster, pass_cost
from inferenceos.tuning.speculation_trials import RankedSetup, SpeculationTrials, plan_seconds
from inferenceos.tuning.trade_off_finalist import trade_off_finalists

_MAX_ROUNDS = 3
_MIN_RACE_TOKENS, _MIN_RACE_SECONDS = 24, 0.35
_RACE_BATCH_SIZES = (1, 4, 8, 16, 32, 64)
# Confirmation requires a gain of 5%, so a setup that measured well under that is not confirmed.
_WORTH_CONFIRMING = 1.035

DraftOffer = Callable[[DraftToDownload | None], Model | None]
"""Offers the user a draft model to download, and returns the model if it was fetched."""


@dataclass(frozen=True)
class SearchResult:
    finalists: list[Setup]
    """The setups to confirm, best first. `Confirmer` decides whether to try the later ones."""
    pace: Pace
    """The best setup's speeds without speculation, or a pilot's if the workload was not timed."""
    pass_cost: PassCost | None = None
    """The model of what it costs to verify draft tokens."""
    bandwidth_share: float | None = None
    """The share of the host's memory bandwidth that decode uses."""
    gain_from_race: float = 1.0
    """The gain from fixing the large faults and from the race, before speculation is tried."""
    pilot_after_fixes: Trial | None = None
    """The pilot trial after the large faults were fixed."""
    load_seconds: float | None = None
    """The time of a load once the weights were in the page cache."""


def sized_workload(inputs: TuneInputs, pace: Pace, pass_seconds: float) -> Workload:
    """Return the workload, with its requests shortened to suit the time and the context."""
    # The engine's default slots share one context among all the requests in flight.
    context = inputs.start.context // inputs.options.concurrency
    return inputs.workload.sized(pace, context, pass_seconds / inputs.options.concurrency)


def policy_from_pilot(inputs: TuneInputs, pilot: Trial, state: State) -> Policy:
    """Return the policy, with a time limit that allows for the speed of the pilot trial."""
    effort, time_limit = inputs.options.effort, inputs.options.time_limit_seconds
    pace = pace_of(pilot)
    workload = sized_workload(inputs, pace, policy_for(effort, state, time_limit).pass_seconds)
    # Most trials cut their answers short, so they take about half of the workload's time.
    trial_seconds = pilot.seconds + workload.pass_seconds(pace) / 2
    return policy_for(effort, state, time_limit, trial_seconds)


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
    offer_draft: DraftOffer = lambda _: None,
) -> SearchResult:
    """Search for setups that are faster than the one whose pilot trial is `baseline`."""
    pilot = fix_large_faults(inputs, search_log, baseline)
    pilot_gain = pilot_request_seconds(baseline) / pilot_request_seconds(pilot)
    if pilot_gain >= LARGE_GAIN and pilot.setup == inputs.defaults_of(pilot.setup):
        policy = after_large_gain(policy)
    pace = pace_of(pilot)
    workload = sized_workload(inputs, pace, policy.pass_seconds)
    if not search_log.has_time_for(pilot.seconds + workload.pass_seconds(pace)):
        search_log.ran_out_of_time = True
        return SearchResult(
            [pilot.setup] if pilot is not baseline else [], pace, pilot_after_fixes=pilot
        )
    stages = _Search(inputs, search_log, policy, placer, workload, pilot)
    stages.simulate_speculation(offer_draft)
    race = stages.race(hints)
    speculation = stages.speculation_trials_for(race.leader_trials[0])
    if speculation:
        choices, plain_trial = speculation.choices(pilot.setup), speculation.plain_trial
    else:
        choices, plain_trial = [RankedSetup(race.leader, 1.0)], race.leader_trials[0]
    gain = race.gain * pilot_gain
    finalists = [each.setup for each in choices if gain * each.gain >= _WORTH_CONFIRMING]
    curve_trial = plain_trial if plain_trial.batch_seconds else stages.observed
    return SearchResult(
        finalists=trade_off_finalists(race, choices[0].setup, speculation, search_log) + finalists,
        pace=pace_of(plain_trial),
        pass_cost=pass_cost(curve_trial, stages.forecaster.situation),
        bandwidth_share=stages.costs.bandwidth_share,
        gain_from_race=gain,
        pilot_after_fixes=pilot,
        load_seconds=stages.observed.load_seconds,
    )


class _Search:
    """The stages that follow the pilot trials. Creating it runs the first trial of the workload."""

    def __init__(
        self,
        inputs: TuneInputs,
        search_log: SearchLog,
        policy: Policy,
        placer: GpuPlacer,
        workload: Workload,
        pilot: Trial,
    ) -> None:
        self._inputs, self._search_log, self._policy = inputs, search_log, policy
        self._placer, self._setup_after_fixes = placer, pilot.setup
        self._full_plan = search_plan(inputs, workload, pace_of(pilot), policy.pass_seconds)
        self._observation_plan = _observation_plan(inputs, policy, workload, pilot)
        self.observed = observed = self._trial(
            without_speculation(pilot.setup),
            self._observation_plan,
            "Timing the workload's requests",
        )
        objective = Objective(workload.weights, inputs.options.goal)
        situation = situation_of(inputs, observed, observed)
        self.costs = cost_model(inputs, objective, situation, figures_by_class(observed))
        self.forecaster = SpeculationForecaster(
            inputs, search_log, policy, objective, observed, situation
        )

    def simulate_speculation(self, offer_draft: DraftOffer) -> None:
        self.forecaster.simulate()
        with self._search_log.paused():
            fetched = offer_draft(self.forecaster.draft_to_download())
        if fetched:
            self._inputs = replace(self._inputs, drafts=[*self._inputs.drafts, fetched])
            situation = self._situation_of(self.observed)
            self.forecaster = replace(self.forecaster, inputs=self._inputs, situation=situation)
            self._search_log.skipped.pop("draft", None)
            self.forecaster.simulate()

    def race(self, hints: SearchHints) -> Race:
        """Race the changes other than speculation, and return the finished race."""
        inputs, observed, forecaster = self._inputs, self.observed, self.forecaster
        # The race leaves time for two full-length trials, if speculation will be tried.
        trials_to_reserve = 2 if forecaster.has_candidates(observed) else 0
        # A setup's curve tells what it would gain from speculation. With several kinds of engine
        # it is always needed, since speculation can pay on one and not on another.
        with_curve = forecaster.predicts_gain or len({build.kind for build in inputs.builds}) > 1
        costs = replace(self.costs, timings=forecaster.projected_timings(observed))
        hints = hints.with_findings_of(observed, inputs)
        race = Race(
            candidates=RaceCandidates(inputs, self._search_log, self._policy, hints, costs),
            plan=_race_plan(self._full_plan, observed, with_curve),
            placer=self._placer,
            situation_of=self._situation_of,
            projected_timings=forecaster.projected_timings,
            reserve_seconds=trials_to_reserve * plan_seconds(self._full_plan, observed),
        )
        race.run(observed, self._observation_plan)
        return race

    def speculation_trials_for(self, winner: Trial) -> SpeculationTrials | None:
        """Prepare to try speculation on the race's winner, or return None if none is worth it."""
        observed, plan = self.observed, self._full_plan
        started_with_speculation = self._setup_after_fixes != observed.setup
        if not (
            started_with_speculation or any(map(self.forecaster.has_candidates, (observed, winner)))
        ):
            return None
        # The race cut its answers short, but speculation must be compared on whole answers. If the
        # race changed nothing, the first trial of the workload may already hold them.
        is_users_own = self._inputs.workload.is_users_own
        is_unchanged = winner.setup == observed.setup
        reference = reusable_part(plan, observed, self._observation_plan, is_users_own)
        if is_unchanged and reference:
            return SpeculationTrials(self.forecaster, observed, reference, plan, self._placer)
        curve_plan = replace(plan, batch_sizes=CURVE_SIZES)
        fresh_trial = self._trial(winner.setup, curve_plan, "Timing the fastest setup so far")
        reference = reusable_part(plan, fresh_trial, curve_plan, is_users_own)
        assert reference
        # The first trial has more prompts, so it is the better basis for forecasts.
        plain_trial = observed if is_unchanged else fresh_trial
        return SpeculationTrials(self.forecaster, plain_trial, reference, plan, self._placer)

    def _situation_of(self, trial: Trial) -> Situation:
        return situation_of(self._inputs, trial, self.observed)

    def _trial(self, setup: Setup, plan: Plan, title: str) -> Trial:
        trial = self._search_log.run_trial(setup, plan, title)
        if trial.failure:
            raise EngineFailure(f"A setup that had loaded failed on the workload. {trial.failure}")
        return trial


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
        must_fit=longest_turns(workload, inputs.options.concurrency),
    )


def situation_of(inputs: TuneInputs, trial: Trial, observed: Trial) -> Situation:
    """Return the situation of `trial`, with the prompt sizes and batch costs of `observed`."""
    timings = figures_by_class(observed)
    longest = max(reply.prompt_tokens for each in observed.replies.values() for reply in each)
    curve = Curve(observed.batch_seconds)
    micro_batch = observed.loaded.micro_batch or DEFAULT_MICRO_BATCH
    situation = inputs.situation(trial.setup, trial.loaded, longest, 1 / pace_of(trial).decode)
    return replace(
        situation,
        demand=replace(situation.demand, needless_prefill_share=trial.needless_prefill_share),
        batch_overhead_tokens=batch_overhead_tokens(curve, timings, micro_batch),
        attention_share=attention_share(curve, timings),
    )


def cost_model(
    inputs: TuneInputs, objective: Objective, situation: Situation, timings: Mapping[str, Figures]
) -> CostModel:
    bandwidth = None if situation.uses_gpu else inputs.bandwidth
    return CostModel(objective, timings, inputs.model.bytes_per_token, bandwidth)


def _race_plan(full_plan: Plan, observed: Trial, with_curve: bool) -> Plan:
    """Shorten the plan's answers for the race.

    Without speculation every token takes about the same time to decode, so timing a few tokens is
    enough to predict the whole answer's time.
    """
    # Where loading is slow, longer answers add little to a trial's time and steady its timings. So
    # the answers of all classes together get as much time as one load takes.
    class_count = len(full_plan.rounds)
    seconds = max(_MIN_RACE_SECONDS, (observed.load_seconds or 0) / class_count)
    # Round down to a multiple of 16, so that a resumed tune plans the same requests.
    tokens = max(_MIN_RACE_TOKENS, round(pace_of(observed).decode * seconds) // 16 * 16)
    return replace(
        full_plan.shortened(tokens),
        purpose="race",
        batch_sizes=_RACE_BATCH_SIZES if with_curve else (),
    )
