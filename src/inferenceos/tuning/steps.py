"""The single steps of a tune, each as a command of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from inferenceos import clock
from inferenceos.cards import card_named, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded
from inferenceos.engines.installed import open_build
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.measure.experiment import Comparison
from inferenceos.measure.plan import longest_turns
from inferenceos.measure.quality import Quality
from inferenceos.measure.statistics import Interval
from inferenceos.measure.trial import CacheCheck, figures_by_class
from inferenceos.measure.validity import Spoiled
from inferenceos.prediction.cost import CURVE_SIZES
from inferenceos.record import Record, Report
from inferenceos.settings import Settings
from inferenceos.setup import ENGINE, Setup
from inferenceos.store import write_report
from inferenceos.tuning.bench import open_bench
from inferenceos.tuning.confirm import REASONS, judge_for, no_effect_reason
from inferenceos.tuning.ledger import Ledger
from inferenceos.tuning.policy import State, policy_for
from inferenceos.tuning.scout import first_that_loads, pace_of, pilot_seconds
from inferenceos.tuning.search import search_plan, sized
from inferenceos.tuning.tune import baseline_key, state_of


class Speeds(Record):
    prompt_tokens: float
    generated_tokens: float
    first_token_seconds: float
    reading_tokens_per_second: float
    generation_tokens_per_second: float | None
    request_seconds: float


class BaselineResult(Report):
    model: str
    setup: Setup
    state: State
    """Against the baseline that this one replaces."""
    classes: dict[str, Speeds]
    load_seconds: float | None
    peak_memory_bytes: int | None
    cache_check: CacheCheck
    loaded: Loaded


class ExperimentResult(Report):
    outcome: Literal["improved", "retained", "inconclusive", "quality_regression"]
    reason: str
    speedup: Interval | None
    loads: int
    seconds: float
    comparison: Comparison | None
    quality: Quality | None


def baseline(settings: Settings, flags: Sequence[str], dialogue: Dialogue) -> BaselineResult:
    with open_bench(settings, flags, dialogue) as bench, bench.measuring("baseline") as (lab, run):
        pilot = first_that_loads(bench, Ledger(lab, run))
        policy, pace = policy_for(settings.effort, state_of(bench, run, pilot)), pace_of(pilot)
        run.remember(baseline_key(bench, pilot.setup), str(pilot_seconds(pilot)))
        workload = sized(bench, pace, policy.pass_seconds)
        plan = search_plan(bench, workload, pace, policy.pass_seconds)
        plan = replace(
            plan, purpose="observe", batch_sizes=CURVE_SIZES, must_fit=longest_turns(workload)
        )
        dialogue.status("Timing real requests", policy.pass_seconds)
        (trial,) = lab.trials([pilot.setup], plan)
        classes = {
            name: Speeds(
                prompt_tokens=each.read,
                generated_tokens=each.written + 1,
                first_token_seconds=each.first_token_seconds,
                reading_tokens_per_second=each.read / each.first_token_seconds,
                generation_tokens_per_second=1 / each.token_seconds if each.token_seconds else None,
                request_seconds=each.seconds,
            )
            for name, each in figures_by_class(trial, trial).items()
        }
        result = BaselineResult(
            model=str(bench.model.path),
            setup=trial.setup,
            state=policy.state,
            classes=classes,
            load_seconds=trial.load_seconds,
            peak_memory_bytes=trial.memory_bytes,
            cache_check=trial.cache_check,
            loaded=trial.loaded,
        )
        result = write_report("baseline", result, settings, dialogue)
        run.finish(result)
        return result


def experiment(
    settings: Settings, flags: Sequence[str], dialogue: Dialogue, values: Mapping[str, object]
) -> ExperimentResult:
    """Compares, and saves nothing."""
    started = clock.now()
    changes = {
        (card := card_named(name)).id: card.parse(str(text)) for name, text in values.items()
    }
    if not changes:
        raise BadInput("Say what to try, as in --set threads=4.")
    with open_bench(settings, flags, dialogue) as bench:
        if ENGINE in changes:
            other = open_build(str(changes[ENGINE]), settings)
            bench, changes[ENGINE] = replace(bench, builds=[*bench.builds, other]), other.program
        wanted = bench.start.changed(changes)
        build = bench.build_of(wanted)
        setup, lacking = supported_part(wanted, build)
        for card_id in lacking.keys() & changes.keys():
            raise BadInput(f"{card_id} cannot be tried on {build.name}: {lacking[card_id]}.")
        with bench.measuring("experiment") as (lab, run):
            comparison = quality = None
            try:
                judge = judge_for(bench, lab, setup)
                quality = judge.quality(setup)
                comparison = judge.experiment(pace_of(judge.baseline)).run(bench.start, setup)
                outcome, reason = comparison.outcome, REASONS[comparison.outcome]
                if outcome == "improved" and comparison.slower_classes:
                    outcome, reason = "retained", f"it slows {', '.join(comparison.slower_classes)}"
                elif outcome == "improved" and comparison.idle_cards:
                    outcome, reason = "retained", no_effect_reason(comparison.idle_cards)
            except Spoiled as error:
                outcome, reason = "inconclusive", str(error)
            except EngineFailure as error:
                if quality is None:
                    raise
                outcome, reason = "inconclusive", str(error)
            harmed = quality is not None and not quality.passed
            result = ExperimentResult(
                outcome="quality_regression" if harmed else outcome,
                reason=quality.summary if quality and harmed else reason,
                speedup=comparison.speedup if comparison else None,
                loads=lab.loads,
                seconds=clock.now() - started,
                comparison=comparison,
                quality=quality,
            )
            result = write_report("experiment", result, settings, dialogue)
            run.finish(result)
            return result
