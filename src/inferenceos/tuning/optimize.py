"""The unattended loop: diagnose, tune, keep or revert, and write a deployment."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from inferenceos.atomic import check_output
from inferenceos.dialogue import Dialogue
from inferenceos.measure.experiment import Comparison
from inferenceos.record import Report
from inferenceos.resolve.given import draft_digest
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import write_report
from inferenceos.store.deployment import Deployment, Round, write_deployment
from inferenceos.tuning.bench import Bench, open_bench
from inferenceos.tuning.diagnose import Diagnosis, examine
from inferenceos.tuning.patient import own_setup
from inferenceos.tuning.payoff import Payoff, Stopwatch
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.tune import tune_on

_MOST_ROUNDS, _LEAST_SECONDS = 4, 20
_FROM_TUNE = ("outcome", "reason", "speedup", "setup")


class OptimizeResult(Report):
    deployment: str
    outcome: str
    reason: str
    saved: bool
    setup: Setup
    rounds: tuple[Round, ...]
    seconds: float
    payoff: Payoff


def optimize(
    settings: Settings,
    flags: Sequence[str],
    dialogue: Dialogue,
    yes: bool = False,
    output: Path | None = None,
    force: bool = False,
) -> OptimizeResult:
    """Nothing is asked. Without `yes` the deployment is written, and no setup is saved."""
    made = datetime.now(UTC)
    path = output or settings.data_dir / "deployments" / f"{made:%Y%m%dT%H%M%S.%fZ}.json"
    check_output(path, force)
    dialogue.can_ask, stopwatch = False, Stopwatch(dialogue)
    budget = settings.time or _MOST_ROUNDS * policy_for(settings.effort, "unknown").limit_seconds
    rounds, kept, reason = list[Round](), list[Comparison](), "the rounds ran out"
    with open_bench(settings, flags, dialogue, tuning=True) as bench:
        saved = bench.in_use.source if bench.in_use else None
        device_bytes, more_to_try = saved.device_bytes if saved else 0, True
        for _ in range(_MOST_ROUNDS):
            if rounds and budget - stopwatch.seconds < _LEAST_SECONDS:
                reason = "the time ran out"
                break
            diagnosis = _diagnosis(bench, flags)
            if not (more_to_try or diagnosis.leads):
                reason = "nothing worthwhile is left"
                break
            limit = min(budget, max(budget - stopwatch.seconds, _LEAST_SECONDS))
            timed = settings.model_copy(update={"time": limit if settings.time else None})
            bench = replace(bench, settings=timed, last_diagnosis=diagnosis.model_dump_json())
            # `start` serves what the latest tune began from, which must have been approved.
            kind = "tune" if yes or not rounds else "unapproved tune"
            result = tune_on(bench, Stopwatch(dialogue), yes, bool(rounds), stopwatch, kind)
            rounds.append(
                Round(finding=diagnosis.primary, **{k: getattr(result, k) for k in _FROM_TUNE})
            )
            bench = replace(bench, subject=bench.subject.model_copy(update={"start": result.setup}))
            if result.outcome == "improved":
                winner = result.verdicts[-1]
                kept += [winner.comparison] if winner.comparison else []
                device_bytes = winner.stress.needed_bytes if winner.stress else 0
            # After each round, so that a failure in the next loses nothing.
            deployment = _deployment(bench, rounds, device_bytes)
            write_deployment(deployment, path, settings, replace=force or len(rounds) > 1)
            dialogue.note_change(f"The deployment {path} was written.")
            if result.outcome != "improved":
                reason = result.reason
                break
            more_to_try = "no time was left" in result.skipped.values()
    outcome = OptimizeResult(
        deployment=str(path.absolute()),
        outcome="improved" if kept else rounds[-1].outcome,
        reason=reason,
        saved=bool(yes and kept),
        setup=bench.start,
        rounds=tuple(rounds),
        seconds=stopwatch.seconds,
        payoff=stopwatch.payoff(kept),
    )
    return write_report("optimize", outcome, settings, dialogue)


def _deployment(bench: Bench, rounds: Sequence[Round], device_bytes: int) -> Deployment:
    return Deployment(
        subject=bench.subject,
        setup=bench.start,
        engine_digest=bench.build_of(bench.start).digest,
        draft_digest=draft_digest(bench.start, bench.settings),
        device_bytes=device_bytes,
        created_at=datetime.now(UTC),
        created_by=f"inferenceos {importlib.metadata.version('inferenceos')}",
        rounds=tuple(rounds),
    )


def _diagnosis(bench: Bench, flags: Sequence[str]) -> Diagnosis:
    with bench.measuring("diagnose") as (lab, run):
        diagnosis = examine(own_setup(bench, lab, run, flags), bench.settings, bench.dialogue)
        run.finish(diagnosis)
    bench.dialogue.say(diagnosis.summary)
    return diagnosis
