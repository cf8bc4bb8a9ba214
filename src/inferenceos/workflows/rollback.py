"""Undoes the last applied change, once the setup from before it has really run again."""

import time
from datetime import UTC, datetime

from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.errors import EngineFailure, InferenceOSError
from inferenceos.machine import assumed_power_source
from inferenceos.measure.workloads.workload import Pace
from inferenceos.record import Report
from inferenceos.resolve.digests import draft_digest
from inferenceos.resolve.saved import find_tuned
from inferenceos.serving.control import Approval, running_services
from inferenceos.settings import Settings
from inferenceos.setup import Setup, changes_text
from inferenceos.store import Saved, open_store, write_report
from inferenceos.store.tune_result import State
from inferenceos.tuning.pilot import PILOT, pace_of
from inferenceos.workflows.job import open_job_at
from inferenceos.workflows.saving import finish_run, state_of


class RollbackResult(Report):
    rolled_back: bool
    model: str
    undone: Setup
    setup: Setup
    """The one from before the change."""
    pace: Pace | None = None
    state: State = "unknown"
    """Its speed now, against its stored baseline."""
    service: str | None = None
    """The running service that was reloaded with it."""


def rollback(settings: Settings, dialogue: Dialogue, yes: bool = False) -> RollbackResult:
    with open_store(settings.data_dir) as store:
        model, found = find_tuned(settings.setup_request(), store, settings.cache_dir, dialogue)
        latest = found.source
        change = latest and store.last_change(latest.subject)
    if not (latest and change):
        raise InferenceOSError(f"No applied change is left to undo for {model.label}.")
    if latest.subject.power_source != assumed_power_source():
        dialogue.say(
            f"Only the setup for {latest.subject.power_source} power has a change to undo."
        )
    now, prior = found.setup, change.saved.prior
    # A tune never changes the user's flags, so a rollback keeps today's where it can.
    if unknown := open_build(prior.engine, settings.cache_dir).unknown_flag(now.flags):
        dialogue.say(f"The earlier engine has no {unknown}, so it gets its own earlier flags.")
    else:
        prior = prior.with_flags(now.flags)
    result = RollbackResult(rolled_back=False, model=str(model.path), undone=now, setup=prior)
    services = [
        (r, on)
        for r, on in running_services(settings.data_dir, settings.timeouts)
        if on.served.model_path == str(model.path)
    ]
    remote, status = next(
        ((r, on) for r, on in services if on.served.setup == now and not on.served.pinned),
        (None, None),
    )
    also = f", and reload the service at {remote.url}" if remote else ""
    if not (yes or dialogue.ask(f"Go back to {changes_text(prior.changes_from(now))}{also}?")):
        return result
    approval = pause = None
    if remote and status and status.engine:
        approval = Approval(
            proposal="rollback",
            setup=now,
            candidate=prior,
            engine=status.engine,
            lapses_at=time.time() + settings.approval_seconds,
        )
        pause = remote.paused(approval, 3 * status.load_seconds)
    settings = settings.model_copy(update={"workload": None})  # Its file may be gone by now.
    with (
        open_job_at(model, prior, settings, dialogue) as job,
        job.measuring("rollback", pause) as (runner, run),
    ):
        if job.store.last_change(latest.subject) != change:
            raise InferenceOSError("Another command changed the setup meanwhile. Run this again.")
        trial = runner.trial(prior, PILOT)
        if trial.failure:
            raise EngineFailure(
                f"The earlier setup does not run, so nothing changed. {trial.failure}"
            )
        if remote and approval:
            remote.keep(approval)
            dialogue.note_change(f"The service at {remote.url} was reloaded.")
        subject = latest.subject.model_copy(update={"model_path": str(model.path), "start": prior})
        run.replace_subject(subject)
        earlier = change.earlier
        saved = Saved(
            subject=subject,
            setup=prior,
            prior=now,
            engine_digest=job.inputs.build_of(prior).digest,
            draft_digest=draft_digest(prior, settings.cache_dir),
            speedup=earlier.speedup if earlier else None,
            device_bytes=earlier.device_bytes if earlier else 0,
            saved_at=datetime.now(UTC),
        )
        measured = {
            "rolled_back": True,
            "pace": pace_of(trial),
            "state": state_of(job, run, trial),
            "service": remote.url if remote and approval else None,
        }
        result = result.model_copy(update=measured)
        finish_run(run, result, saved, dialogue, undoes=change.id)
        result = write_report("rollback", result, settings.report_policy, dialogue)
    for other, on in services:
        if other.url != result.service and not on.served.pinned:
            dialogue.say(f"The service at {other.url} keeps its own setup until it is restarted.")
    return result
