"""The `optimize` command: it repeats a diagnosis and a tune, and writes a deployment file."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from inferenceos.atomic import check_output
from inferenceos.dialogue import Dialogue
from inferenceos.measure.comparison import Comparison
from inferenceos.record import Report
from inferenceos.resolve.digests import draft_digest
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import write_report
from inferenceos.store.deployment import Deployment, Round, write_deployment
from inferenceos.store.store import UNAPPROVED_TUNE
from inferenceos.store.tune_result import Payoff
from inferenceos.tuning.policy import policy_for
from inferenceos.workflows.diagnose.diagnose import Diagnosis, examine
from inferenceos.workflows.diagnose.target import own_setup
from inferenceos.workflows.job import Job, open_job
from inferenceos.workflows.payoff import Stopwatch
from inferenceos.workflows.tune import run_tune

_MAX_ROUNDS, _MIN_ROUND_SECONDS = 4, 20
_FIELDS_FROM_TUNE = ("outcome", "reason", "speedup", "setup")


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
    """Run without asking questions. The deployment is always written, but only `yes` saves."""
    started_at = datetime.now(UTC)
    path = output or settings.data_dir / "deployments" / f"{started_at:%Y%m%dT%H%M%S.%fZ}.json"
    check_output(path, force)
    dialogue.can_ask, stopwatch = False, Stopwatch(dialogue)
    budget = settings.time or _MAX_ROUNDS * policy_for(settings.effort, "unknown").limit_seconds
    rounds, confirmed, reason = list[Round](), list[Comparison](), "the rounds ran out"
    with open_job(settings, flags, dialogue, tuning=True) as job:
        saved = job.in_use.saved_for_engine if job.in_use else None
        device_bytes, more_to_try = saved.device_bytes if saved else 0, True
        for _ in range(_MAX_ROUNDS):
            if rounds and budget - stopwatch.seconds < _MIN_ROUND_SECONDS:
                reason = "the time ran out"
                break
            diagnosis = _diagnosis(job, flags)
            if not (more_to_try or diagnosis.cards_to_try):
                reason = "nothing worthwhile is left"
                break
            limit = min(budget, max(budget - stopwatch.seconds, _MIN_ROUND_SECONDS))
            if settings.time:
                options = job.inputs.options._replace(time_limit_seconds=limit)
                job = replace(job, inputs=replace(job.inputs, options=options))
            kind = "tune" if yes else UNAPPROVED_TUNE
            result = run_tune(job, Stopwatch(dialogue), yes, fresh=bool(rounds), run_kind=kind)
            rounds.append(
                Round(
                    finding=diagnosis.primary, **{k: getattr(result, k) for k in _FIELDS_FROM_TUNE}
                )
            )
            job = job.starting_from(result.setup)
            if result.outcome == "improved":
                winner = result.verdicts[-1]
                confirmed += [winner.comparison] if winner.comparison else []
                device_bytes = winner.stress.needed_bytes if winner.stress else 0
            # Write after each round, so that a failure in the next one loses nothing.
            deployment = _deployment(job, rounds, device_bytes)
            write_deployment(deployment, path, settings.data_dir, replace=force or len(rounds) > 1)
            dialogue.note_change(f"The deployment {path} was written.")
            if result.outcome != "improved":
                reason = result.reason
                break
            more_to_try = result.ran_out_of_time
    outcome = OptimizeResult(
        deployment=str(path.absolute()),
        outcome="improved" if confirmed else rounds[-1].outcome,
        reason=reason,
        saved=bool(yes and confirmed),
        setup=job.start,
        rounds=tuple(rounds),
        seconds=stopwatch.seconds,
        payoff=stopwatch.payoff(confirmed, job.runners),
    )
    return write_report("optimize", outcome, settings.report_policy, dialogue)


def _deployment(job: Job, rounds: Sequence[Round], device_bytes: int) -> Deployment:
    return Deployment(
        subject=job.subject,
        setup=job.start,
        engine_digest=job.inputs.build_of(job.start).digest,
        draft_digest=draft_digest(job.start, job.settings.cache_dir),
        device_bytes=device_bytes,
        created_at=datetime.now(UTC),
        created_by=f"inferenceos {importlib.metadata.version('inferenceos')}",
        rounds=tuple(rounds),
    )


def _diagnosis(job: Job, flags: Sequence[str]) -> Diagnosis:
    with job.measuring("diagnose") as (runner, run):
        diagnosis = examine(own_setup(job, runner, run, flags), job.dialogue)
        run.finish(diagnosis)
    job.dialogue.say(diagnosis.summary)
    return diagnosis
