"""Observe, predict, race, and choose speculation: from a baseline to a few finalists."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from inferenceos.cards import Situation
from inferenceos.errors import EngineFailure
from inferenceos.measure.plan import Plan, plan_for
from inferenceos.measure.trial import Figures, Trial, figures_by_class
from inferenceos.measure.workload import Pace, Workload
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
from inferenceos.tuning.bench import Bench
from inferenceos.tuning.ledger import Ledger
from inferenceos.tuning.options import without_speculation
from inferenceos.tuning.policy import Policy
from inferenceos.tuning.race import Race
from inferenceos.tuning.scout import pace_of, pilot_seconds, rescue
from inferenceos.tuning.shootout import Choice, Shootout
from inferenceos.tuning.speculate import Speculator, pass_cost

_MOST_ROUNDS = 3
_RACE_TOKENS, _RACE_SECONDS = 24, 0.35
_RACE_CURVE = (1, 4, 8, 16, 32, 64)
# Confirmation needs 5%; a finalist that the search puts well under that is not worth its time.
_WORTH_CONFIRMING = 1.035
_WORTH_A_TRADE = 1.15


@dataclass(frozen=True)
class Findings:
    finalists: list[Setup]
    """The best first; the others stand by in case it is vetoed."""
    pace: Pace
    """Of the best setup that was timed with no speculation."""
    pass_cost: PassCost | None = None
    bandwidth_share: float | None = None
    race_gain: float = 1.0
    """From the changes other than speculation."""


def sized(bench: Bench, pace: Pace, policy: Policy) -> Workload:
    # The engine's default slots share one context among all the requests in flight.
    context = bench.start.context // bench.settings.concurrency
    return bench.workload.sized(pace, context, policy.pass_seconds / bench.settings.concurrency)


def search_plan(bench: Bench, workload: Workload, pace: Pace, seconds: float) -> Plan:
    """Each class gets an equal share of the time, so the quick ones are seen on more prompts."""
    concurrency = bench.settings.concurrency
    share = seconds / len(workload.classes) / concurrency
    rounds = {
        each.name: min(_MOST_ROUNDS, round(share / pace.seconds(*each.token_counts())))
        for each in workload.classes
    }
    return plan_for(workload, "search", concurrency, rounds)


def search(bench: Bench, ledger: Ledger, policy: Policy, baseline: Trial) -> Findings:
    pilot = rescue(bench, ledger, baseline)
    gain, pace = pilot_seconds(baseline) / pilot_seconds(pilot), pace_of(pilot)
    workload = sized(bench, pace, policy)
    if not ledger.affords(pilot.seconds + workload.pass_seconds(pace)):
        ledger.note("The time limit left no room for more than a first look.")
        return Findings([pilot.setup] if pilot is not baseline else [], pace)
    plan = search_plan(bench, workload, pace, 2 * policy.pass_seconds)
    plan = replace(plan, purpose="observe", batch_sizes=CURVE_SIZES, transcribe=True)
    observed = _must_run(ledger, without_speculation(pilot.setup), plan, "Observing real requests")
    objective = Objective(workload.weights, bench.settings.goal)
    situation = situation_of(bench, observed, observed)
    speculator = Speculator(bench, ledger, policy, objective, observed, situation)
    speculator.simulate()

    check = search_plan(bench, workload, pace, policy.pass_seconds)
    costs = cost_model(bench, objective, situation, speculator.outlook(observed))
    race = Race(
        bench,
        ledger,
        policy,
        _race_plan(check, observed, with_curve=bool(speculator.shortlist)),
        costs,
        lambda trial: situation_of(bench, trial, observed),
        speculator.outlook,
        reserve_seconds=speculator.has_trials
        * (1 + policy.speculation_trials)
        * observed.seconds
        / 3,
    )
    best, plain = race.run(observed), observed
    has_speculation = speculator.has_trials or pilot.setup != observed.setup
    if best != observed.setup and has_speculation:
        plain = _must_run(
            ledger, best, replace(check, batch_sizes=CURVE_SIZES), "Timing the leader"
        )
    choices = [Choice(best, 1.0)]
    if has_speculation:
        choices = Shootout(speculator, plain, check).choices(pilot.setup)
    finalists = [
        setup
        for setup, more in choices
        if setup != baseline.setup and gain * race.gain * more >= _WORTH_CONFIRMING
    ]
    for setup, traded in race.trade_offs.items():
        if traded >= _WORTH_A_TRADE * race.gain * choices[0].gain:
            changes = changes_text(setup.changes_from(observed.setup))
            ledger.note(f"{changes} looks {traded:.2f} times as fast overall, but slows a class.")
            if bench.dialogue.can_ask:
                finalists.insert(0, setup)
            else:
                ledger.note("Only a person at a terminal can take such a trade-off.")
    share = cost_model(
        bench, objective, situation, figures_by_class(observed, observed)
    ).bandwidth_share
    return Findings(finalists, pace_of(plain), pass_cost(plain, situation), share, gain * race.gain)


def situation_of(bench: Bench, trial: Trial, observed: Trial) -> Situation:
    shape = figures_by_class(observed, observed)
    longest = max(reply.prompt_tokens for each in observed.replies.values() for reply in each)
    curve, micro_batch = Curve(observed.batch_seconds), observed.loaded.micro_batch or 512
    return replace(
        bench.situation(trial.setup, trial.loaded, longest),
        batch_overhead_tokens=batch_overhead_tokens(curve, shape, micro_batch),
        attention_share=attention_share(curve, shape),
    )


def cost_model(
    bench: Bench, objective: Objective, situation: Situation, shape: Mapping[str, Figures]
) -> CostModel:
    bandwidth = None if situation.uses_gpu else bench.bandwidth
    return CostModel(objective, shape, bench.model.bytes_per_token, bandwidth)


def _race_plan(check: Plan, observed: Trial, with_curve: bool) -> Plan:
    """Without speculation every token costs the same, so a few stand for the whole answer."""
    seconds = max(_RACE_SECONDS, (observed.load_seconds or 0) / len(check.rounds))
    tokens = max(_RACE_TOKENS, round(pace_of(observed).generating * seconds) // 16 * 16)
    return replace(
        check.shortened(tokens), purpose="race", batch_sizes=_RACE_CURVE if with_curve else ()
    )


def _must_run(ledger: Ledger, setup: Setup, plan: Plan, title: str) -> Trial:
    trial = ledger.trial(setup, plan, title)
    if trial.failure:
        raise EngineFailure(f"A setup that had loaded failed on the workload. {trial.failure}")
    return trial
