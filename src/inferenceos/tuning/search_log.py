"""Runs a search's trials, tracks its time limit, and records what was tried or skipped."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import geometric_mean

from inferenceos import clock
from inferenceos.measure.plan import Plan
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.trial import Trial
from inferenceos.setup import Changes, Setup
from inferenceos.store import Run, Step


class SearchLog:
    """Every trial of a search runs through its log, which may reuse one from an interrupted run."""

    def __init__(self, runner: TrialRunner, run: Run) -> None:
        self.runner = runner
        self.limit_seconds: float | None = None
        self.steps: list[Step] = []
        self.skipped: dict[str, str] = {}
        self.notes: list[str] = []
        self.trials = self.resumed = 0
        self.ran_out_of_time = False
        """Whether something worth trying was left for lack of time."""
        self._run = run
        self._started = clock.now()
        self._reusable: dict[tuple[Setup, str], list[Trial]] = defaultdict(list)
        self._earlier_steps = run.earlier_steps()

    @property
    def elapsed(self) -> float:
        return clock.now() - self._started

    @property
    def seconds_left(self) -> float | None:
        return None if self.limit_seconds is None else self.limit_seconds - self.elapsed

    def has_time_for(self, seconds: float) -> bool:
        return self.seconds_left is None or seconds <= self.seconds_left

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time for a question or a download out of the search's time."""
        paused_at = clock.now()
        yield
        self._started += clock.now() - paused_at

    def reuse(self, trials: Iterable[Trial]) -> None:
        """Keep trials from an interrupted tune. Each can replace one new trial."""
        for trial in trials:
            if not trial.spoiled:
                self._reusable[trial.setup, trial.plan].append(trial)

    def run_trial(self, setup: Setup, plan: Plan, title: str) -> Trial:
        """Run a trial, or reuse a stored one of the same setup and plan."""
        self.trials += 1
        # Transcripts are never stored, so a plan that needs them must run again.
        if not plan.transcribe and (reusable := self._reusable[setup, plan.digest]):
            self.resumed += 1
            return reusable.pop(0)
        self.runner.dialogue.status(title, self.seconds_left)
        return self.runner.try_trial(setup, plan)

    def record(self, step: Step) -> None:
        self.steps.append(step)
        self._run.add_step(step)
        for card_id in step.changes:
            self.skipped.pop(card_id, None)

    def skip(self, card_id: str, reason: str) -> None:
        """Record why a card was not tried, unless it was tried or already has a reason."""
        if not any(card_id in step.changes for step in self.steps):
            self.skipped.setdefault(card_id, reason)

    def skip_all(self, reasons: Mapping[str, str]) -> None:
        for card_id, reason in reasons.items():
            self.skip(card_id, reason)

    def note(self, text: str) -> None:
        self.notes.append(text)
        self.runner.dialogue.say(text)

    def earlier_gain(self, changes: Changes) -> float | None:
        """Return the change's mean gain in earlier tunes of this model family on this machine."""
        # A step that failed has no measurement, and counts as half the speed.
        gains = [step.measured or 0.5 for step in self._earlier_steps if step.changes == changes]
        return geometric_mean(gains) if gains else None
