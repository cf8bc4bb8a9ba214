"""The main job: find a faster setup, prove it, ask, and save it."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from inferenceos.cards import card_named, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.digests import text_digest
from inferenceos.measure.lab import Lab
from inferenceos.measure.statistics import Outcome
from inferenceos.measure.trial import Trial
from inferenceos.measure.validity import Spoiled
from inferenceos.record import Record
from inferenceos.resolve.given import draft_digest
from inferenceos.settings import Settings
from inferenceos.setup import ENGINE, Setup, Value, changes_text
from inferenceos.store import Run, Saved, parsed, write_report
from inferenceos.tuning.bench import Bench, open_bench
from inferenceos.tuning.confirm import Judge, Verdict
from inferenceos.tuning.ledger import Ledger
from inferenceos.tuning.payoff import Stopwatch
from inferenceos.tuning.placer import placer_for
from inferenceos.tuning.policy import State, performance_state, policy_for
from inferenceos.tuning.result import Accounts, TuneResult
from inferenceos.tuning.scout import PILOT, first_that_loads, pace_of, pilot_seconds
from inferenceos.tuning.search import Findings, policy_after, search


def baseline_key(bench: Bench, setup: Setup) -> str:
    return text_digest("baseline", bench.subject.model_digest, bench.subject.power_source, setup)


def state_of(bench: Bench, run: Run, pilot: Trial) -> State:
    """Against this setup's stored baseline, which the first measurement sets."""
    key = baseline_key(bench, pilot.setup)
    if (stored := run.recall(key)) is None:
        run.remember(key, str(pilot_seconds(pilot)))
    return performance_state(float(stored) / pilot_seconds(pilot) if stored else None)


def tune(
    settings: Settings,
    flags: Sequence[str],
    dialogue: Dialogue,
    yes: bool = False,
    build_engine: bool = False,
    fresh: bool = False,
) -> TuneResult:
    stopwatch = Stopwatch(dialogue)
    with open_bench(settings, flags, dialogue, tuning=True, compile_engine=build_engine) as bench:
        return tune_on(bench, stopwatch, yes, fresh)


def tune_on(
    bench: Bench,
    stopwatch: Stopwatch,
    yes: bool,
    fresh: bool,
    also: Stopwatch | None = None,
    kind: str = "tune",
) -> TuneResult:
    with bench.measuring(kind) as (lab, run):
        job = _Tune(bench, run, Ledger(lab, run), yes, fresh)
        try:
            job.work()
        except Spoiled as error:
            job.ending = ("inconclusive", str(error))
        for each in filter(None, (stopwatch, also)):
            each.count(lab)
        finish(run, result := job.result(stopwatch), job.saved, bench.dialogue)
        # Only now, so that a kill never leaves a report of something that was not saved.
        return write_report("tune", result, bench.settings, bench.dialogue)


def finish(
    run: Run, result: Record, saved: Saved | None, dialogue: Dialogue, undoes: int | None = None
) -> None:
    try:
        run.finish(result, saved, undoes)
    finally:  # Ctrl+C can come just after the commit.
        if saved and run.has_saved:
            dialogue.note_change("The saved setup was changed; `inferenceos knowledge` shows it.")


def saved_from(winner: Verdict, bench: Bench, lab: Lab, run: Run) -> Saved:
    assert winner.comparison
    run.remember(baseline_key(bench, winner.setup), str(winner.pilot_seconds))
    return Saved(
        subject=bench.subject,
        setup=winner.setup,
        prior=bench.start,
        engine_digest=lab.build_of(winner.setup).digest,
        draft_digest=draft_digest(winner.setup, bench.settings),
        speedup=winner.comparison.speedup,
        device_bytes=winner.stress.needed_bytes if winner.stress else 0,
        saved_at=datetime.now(UTC),
    )


class _Tune:
    def __init__(self, bench: Bench, run: Run, ledger: Ledger, yes: bool, fresh: bool) -> None:
        self.bench, self.run, self.ledger = bench, run, ledger
        self._yes, self._fresh = yes, fresh
        self._answers: dict[str, bool] = {}
        self.policy = policy_for(bench.settings.effort, "unknown", bench.settings.time)
        self.baseline = bench.start
        self.findings: Findings | None = None
        self.verdicts: list[Verdict] = []
        self.saved: Saved | None = None
        self.ending: tuple[Outcome, str] | None = None
        self.search_seconds = self.estimated_seconds = 0.0

    def work(self) -> None:
        bench, ledger = self.bench, self.ledger
        baseline = first_that_loads(bench, ledger)
        self.baseline = baseline.setup
        state = state_of(bench, self.run, baseline)
        self.policy = policy_after(bench, baseline, state)
        ledger.limit_seconds = self.estimated_seconds = self.policy.limit_seconds
        if state in ("degraded", "severely degraded"):
            ledger.note(f"Against its stored baseline, this setup's speed is {state}.")
        placer = placer_for(bench, ledger.lab)
        self.findings = self._without_searching(baseline) or search(
            bench, ledger, self.policy, baseline, placer
        )
        self.search_seconds = ledger.elapsed
        finalists = self.findings.finalists
        judge = Judge(bench, ledger.lab, self.policy, baseline, self.findings, placer)
        self.estimated_seconds += judge.seconds(finalists[0]) if finalists else 0
        self.verdicts = judge.best_of(finalists)
        self._settle(judge)

    def _settle(self, judge: Judge) -> None:
        """Saves the winner once every change in it has been accepted."""
        confirmed = set()
        while winner := self._winner:
            self.bench.dialogue.show(winner)
            accepted = self._accepted_part(winner.setup)
            if accepted == winner.setup:
                self.saved = saved_from(winner, self.bench, self.ledger.lab, self.run)
                return
            if accepted == self.bench.start or accepted in confirmed:
                return
            self.bench.dialogue.say(
                "That combination has not been measured, so it is confirmed first."
            )
            confirmed.add(accepted)
            self.verdicts += judge.best_of([accepted])
        if (
            self.baseline != self.bench.start
            and self._accepted_part(self.baseline) == self.baseline
        ):
            self.run.replace_subject(self.bench.subject.model_copy(update={"start": self.baseline}))

    def _without_searching(self, baseline: Trial) -> Findings | None:
        """A search whose every input is the same as last time would find the same."""
        if self._fresh or self.policy.state != "normal":
            return None
        if interrupted := self.run.interrupted_trials():
            self.ledger.reuse(interrupted)
            self.ledger.note(
                f"Resuming an interrupted tune, of which {len(interrupted)} trials are kept."
            )
            return None
        stored = self.run.earlier_result()
        last = parsed(TuneResult, stored) if stored else None
        if last is None or last.outcome == "inconclusive" or baseline.setup != self.bench.start:
            return None
        if last.setup == baseline.setup:
            self.ending = (
                "retained",
                "nothing has changed since the last tune; --fresh searches again",
            )
            return Findings([], pace_of(baseline))
        if last.start != baseline.setup or last.saved:
            return None
        self.ledger.note(
            "The last tune's winner was not saved, so it goes straight to confirmation."
        )
        self.ledger.steps += last.steps
        pilot = self.ledger.trial(last.setup, PILOT, "Loading the last tune's winner")
        return None if pilot.failure else Findings([last.setup], pace_of(pilot))

    @property
    def _winner(self) -> Verdict | None:
        return next((each for each in self.verdicts[-1:] if each.outcome == "improved"), None)

    def _accepted_part(self, setup: Setup) -> Setup:
        """Each change is asked about once, and a "no" stands."""
        accepted: dict[str, Value | None] = {}
        for key, value in setup.changes_from(self.bench.start).items():
            question = f"Apply {changes_text({key: value})} ({card_named(key).setting})?"
            if question not in self._answers:
                self._answers[question] = self._yes or self.bench.dialogue.ask(question)
            accepted |= {key: value} if self._answers[question] else {}
        part = self.bench.start.changed(accepted)
        return supported_part(part, self.ledger.lab.build_of(part))[0]

    def _outcome(self) -> tuple[Outcome, str]:
        if self.ending:
            return self.ending
        if not self.verdicts and self.baseline != self.bench.start:
            return "retained", "your setup does not run, and nothing beat the first one that does"
        if not self.verdicts and self.ledger.ran_out:
            return "retained", "time ran out before anything better was found; try a larger --time"
        if not self.verdicts:
            return "retained", "nothing better was found"
        last = self.verdicts[-1]
        if last.outcome == "quality_regression":
            return "retained", f"the faster setup failed the quality gate ({last.reason})"
        return last.outcome, last.reason

    def result(self, stopwatch: Stopwatch) -> TuneResult:
        bench, ledger = self.bench, self.ledger
        winner = None if self.ending else self._winner
        comparison = winner.comparison if winner else None
        new_engine = comparison is not None and comparison.before.engine != comparison.after.engine
        on_one_engine = winner.against_defaults if winner and new_engine else comparison
        engine_gains = [
            s.measured for s in ledger.steps if ENGINE in s.changes and s.verdict == "kept"
        ]
        outcome, reason = self._outcome()
        return TuneResult(
            outcome=outcome,
            reason=reason,
            speedup=comparison.speedup if comparison else None,
            saved=self.saved is not None,
            loads=ledger.lab.loads,
            seconds=stopwatch.seconds,
            model=str(bench.model.path),
            workload=bench.workload.name,
            goal=bench.settings.goal,
            state=self.policy.state,
            start=bench.start,
            setup=winner.setup if winner else self.baseline,
            engine_gain=math.prod(filter(None, engine_gains))
            if new_engine and engine_gains
            else None,
            settings_speedup=on_one_engine.speedup if on_one_engine else None,
            bandwidth_share=self.findings.bandwidth_share if self.findings else None,
            verdicts=tuple(self.verdicts),
            steps=tuple(ledger.steps),
            skipped=ledger.skipped,
            notes=tuple(ledger.notes),
            accounts=Accounts(
                policy=self.policy,
                estimated_seconds=self.estimated_seconds,
                search_seconds=self.search_seconds,
                trials=ledger.trials,
                resumed_trials=ledger.resumed,
                retries=ledger.lab.retries,
            ),
            payoff=stopwatch.payoff(
                [comparison] if comparison else None if outcome == "inconclusive" else []
            ),
        )
