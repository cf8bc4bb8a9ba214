"""Saves a confirmed setup, and compares a setup's speed with its stored baseline."""

from datetime import UTC, datetime

from inferenceos.dialogue import Dialogue
from inferenceos.digests import text_digest
from inferenceos.measure.trial import Trial
from inferenceos.record import Record
from inferenceos.resolve.digests import draft_digest
from inferenceos.setup import Setup
from inferenceos.store import Run, Saved
from inferenceos.store.tune_result import State, Verdict
from inferenceos.tuning.pilot import pilot_request_seconds
from inferenceos.tuning.policy import performance_state
from inferenceos.workflows.job import Job


def baseline_key(job: Job, setup: Setup) -> str:
    return text_digest("baseline", job.subject.model_digest, job.subject.power_source, setup)


def state_against_stored_baseline(job: Job, run: Run, pilot: Trial) -> State:
    """Compare the pilot's speed with the setup's stored baseline. Store one if there is none."""
    key = baseline_key(job, pilot.setup)
    if (stored := run.recall(key)) is None:
        run.remember(key, str(pilot_request_seconds(pilot)))
    return performance_state(float(stored) / pilot_request_seconds(pilot) if stored else None)


def finish_run(
    run: Run, result: Record, saved: Saved | None, dialogue: Dialogue, undoes: int | None = None
) -> None:
    """Store the result and any new setup. Note a save, for the message after Ctrl+C."""
    try:
        run.finish(result, saved, undoes)
    finally:  # Ctrl+C can come just after the commit.
        if saved and run.has_saved:
            dialogue.note_change("The saved setup was changed; `inferenceos knowledge` shows it.")


def saved_from(winner: Verdict, job: Job, run: Run) -> Saved:
    """Build the record to save for the winner, and make its pilot time its stored baseline."""
    assert winner.comparison
    run.remember(baseline_key(job, winner.setup), str(winner.pilot_seconds))
    return Saved(
        subject=job.subject,
        setup=winner.setup,
        prior=job.start,
        engine_digest=job.inputs.build_of(winner.setup).digest,
        draft_digest=draft_digest(winner.setup, job.settings.cache_dir),
        speedup=winner.comparison.speedup,
        device_bytes=winner.stress.needed_bytes if winner.stress else 0,
        saved_at=datetime.now(UTC),
    )
