"""The `experiment` command: it compares one change with the current setup."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from inferenceos import clock
from inferenceos.cards import card_named, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.measure.comparison import Comparison
from inferenceos.measure.quality import Quality
from inferenceos.measure.statistics import Interval
from inferenceos.measure.validity import Spoiled
from inferenceos.record import Report
from inferenceos.settings import Settings
from inferenceos.setup import ENGINE
from inferenceos.store import write_report
from inferenceos.tuning.confirm import REASONS, confirmer_for, no_effect_reason
from inferenceos.tuning.pilot import pace_of
from inferenceos.workflows.job import open_job


class ExperimentResult(Report):
    outcome: Literal["improved", "retained", "inconclusive", "quality_regression"]
    reason: str
    speedup: Interval | None
    loads: int
    seconds: float
    comparison: Comparison | None
    quality: Quality | None


def experiment(
    settings: Settings, flags: Sequence[str], dialogue: Dialogue, values: Mapping[str, object]
) -> ExperimentResult:
    """Compare the current setup with a copy that has `values` set. No setup is saved."""
    started = clock.now()
    changes = {
        (card := card_named(name)).id: card.parse(str(text)) for name, text in values.items()
    }
    if not changes:
        raise BadInput("Say what to try, as in --set threads=4.")
    with open_job(settings, flags, dialogue) as job:
        if ENGINE in changes:
            other = open_build(str(changes[ENGINE]), settings.cache_dir)
            job = replace(job, inputs=replace(job.inputs, builds=[*job.inputs.builds, other]))
            changes[ENGINE] = other.program
        wanted = job.start.changed(changes)
        build = job.inputs.build_of(wanted)
        setup, lacking = supported_part(wanted, build)
        for card_id in lacking.keys() & changes.keys():
            raise BadInput(f"{card_id} cannot be tried on {build.name}: {lacking[card_id]}.")
        with job.measuring("experiment") as (runner, run):
            comparison = quality = None
            try:
                confirmer = confirmer_for(job.inputs, runner, setup)
                quality = confirmer.quality_check.judge(setup)
                comparison = confirmer.planner.against(pace_of(confirmer.baseline_pilot)).run(
                    job.start, setup
                )
                outcome, reason = comparison.outcome, REASONS[comparison.outcome]
                if outcome == "improved" and comparison.slower_classes:
                    outcome, reason = (
                        "retained",
                        f"the change slows {', '.join(comparison.slower_classes)}",
                    )
                elif outcome == "improved" and (loss := comparison.generation_loss):
                    outcome, reason = "retained", f"generation is {loss:.0%} slower"
                elif outcome == "improved" and comparison.idle_cards:
                    outcome, reason = "retained", no_effect_reason(comparison.idle_cards)
            except Spoiled as error:
                outcome, reason = "inconclusive", str(error)
            except EngineFailure as error:
                if quality is None:
                    raise
                outcome, reason = "inconclusive", str(error)
            failed_gate = quality is not None and not quality.passed
            result = ExperimentResult(
                outcome="quality_regression" if failed_gate else outcome,
                reason=quality.summary if quality and failed_gate else reason,
                speedup=comparison.speedup if comparison else None,
                loads=runner.loads,
                seconds=clock.now() - started,
                comparison=comparison,
                quality=quality,
            )
            result = write_report("experiment", result, settings.report_policy, dialogue)
            run.finish(result)
            return result
