"""Undoes the last saved change, after checking that the earlier setup still runs."""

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
from inferenceos.workflows.saving import finish_run, state_against_stored_baseline


class RollbackResult(Report):
    rolled_back: bool
    model: str
    undone: Setup
    setup: Setup
    """The setup from before the change."""
    pace: Pace | None = None
    state: State = "unknown"
    """The restored setup's speed, compared with its stored baseline."""
    service: str | None = None
    """The URL of the running service that was reloaded with the restored setup."""


def rollback(settings: Settings, dialogue: Dialogue, yes: bool = False) -> RollbackResult:
    with open_store(settings.data_dir) as store:
        model, in_use = find_tuned(settings.setup_request(), store, settings.cache_dir, dialogue)
        latest = in_use.saved_for_engine
        change = latest and store.last_change(latest.subject)
    if not (latest and change):
        raise InferenceOSError(f"No applied change is left to undo for {model.label}.")
    if latest.subject.power_source != assumed_power_source():
        dialogue.say(
            f"Only the setup for {latest.subject.power_source} power has a change to undo."
        )
    current, prior = in_use.setup, change.saved.prior
    # A tune never changes the user's flags, so a rollback keeps the current ones if it can.
    if unknown := open_build(prior.engine, settings.cache_dir).unknown_flag(current.flags):
        dialogue.say(f"The earlier engine has no {unknown}, so it gets its own earlier flags.")
    else:
        prior = prior.with_flags(current.flags)
    result = RollbackResult(rolled_back=False, model=str(model.path), undone=current, setup=prior)
    services = [
        (service, service_status)
        for service, service_status in running_services(settings.data_dir, settings.timeouts)
        if service_status.served.model_path == str(model.path)
    ]
    remote, status = next(
        (
            (service, service_status)
            for service, service_status in services
            if service_status.served.setup == current and not service_status.served.pinned
        ),
        (None, None),
    )
    reload_clause = f", and reload the service at {remote.url}" if remote else ""
    changes = changes_text(prior.changes_from(current))
    if not (yes or dialogue.ask(f"Go back to {changes}{reload_clause}?")):
        return result
    approval = pause = None
    if remote and status and status.engine:
        approval = Approval(
            proposal="rollback",
            setup=current,
            candidate=prior,
            engine=status.engine,
            lapses_at=time.time() + settings.approval_seconds,
        )
        pause = remote.paused(approval, 3 * status.load_seconds)
    # The workload is not needed, and its file may be gone.
    settings = settings.model_copy(update={"workload": None})
    with (
        open_job_at(model, prior, settings, dialogue) as job,
        job.measuring("rollback", pause) as (runner, run),
    ):
        if job.store.last_change(latest.subject) != change:
            raise InferenceOSError("Another command changed the setup meanwhile. Run this again.")
        trial = runner.try_trial(prior, PILOT)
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
            prior=current,
            engine_digest=job.inputs.build_of(prior).digest,
            draft_digest=draft_digest(prior, settings.cache_dir),
            speedup=earlier.speedup if earlier else None,
            device_bytes=earlier.device_bytes if earlier else 0,
            saved_at=datetime.now(UTC),
        )
        measured = {
            "rolled_back": True,
            "pace": pace_of(trial),
            "state": state_against_stored_baseline(job, run, trial),
            "service": remote.url if remote and approval else None,
        }
        result = result.model_copy(update=measured)
        finish_run(run, result, saved, dialogue, undoes=change.id)
        result = write_report("rollback", result, settings.report_policy, dialogue)
    for other, service_status in services:
        if other.url != result.service and not service_status.served.pinned:
            dialogue.say(f"The service at {other.url} keeps its own setup until it is restarted.")
    return result
