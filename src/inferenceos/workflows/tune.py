"""The `tune` command: it finds a faster setup, confirms the gain, asks, and saves the setup."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from inferenceos.cards import card_named, supported_part
from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.measure.statistics import Interval, Outcome
from inferenceos.measure.trial import Trial
from inferenceos.measure.validity import Spoiled
from inferenceos.prediction.siblings import sibling_of
from inferenceos.settings import Settings
from inferenceos.setup import ENGINE, Setup, Value, changes_text
from inferenceos.store import Run, Saved, Step, StepOutcome, parsed, write_report
from inferenceos.store.tune_result import SearchSpending, TuneResult, Verdict
from inferenceos.tuning.confirm import Confirmer
from inferenceos.tuning.gpu_placement import placer_for
from inferenceos.tuning.pilot import PILOT, first_that_loads, pace_of
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.rival_engines import with_acceptable_engines
from inferenceos.tuning.search import SearchResult, policy_from_pilot, search
from inferenceos.tuning.search_log import SearchLog
from inferenceos.workflows.draft_offer import offer_draft_model
from inferenceos.workflows.hints import hints_for
from inferenceos.workflows.job import Job, open_job
from inferenceos.workflows.payoff import Stopwatch
from inferenceos.workflows.prompt_cache_offer import offer_prompt_cache
from inferenceos.workflows.saving import finish_run, saved_from, state_against_stored_baseline


def tune(
    settings: Settings,
    flags: Sequence[str],
    dialogue: Dialogue,
    yes: bool = False,
    build_engine: bool = False,
    fresh: bool = False,
    fetch_draft: bool = False,
) -> TuneResult:
    if fetch_draft and "draft" in settings.tune_options.skipped_cards:
        raise BadInput("--fetch-draft cannot be used with --skip draft. Leave one out.")
    if build_engine and ENGINE in settings.tune_options.skipped_cards:
        raise BadInput("--build-engine cannot be used with --skip engine. Leave one out.")
    stopwatch = Stopwatch(dialogue)
    with open_job(
        settings, flags, dialogue, tuning=True, compile_engine=build_engine, preload=True
    ) as job:
        return run_tune(job, stopwatch, yes, fresh, fetch_draft=fetch_draft)


def run_tune(
    job: Job,
    stopwatch: Stopwatch,
    yes: bool,
    fresh: bool,
    run_kind: str = "tune",
    fetch_draft: bool = False,
) -> TuneResult:
    """Run a tune, and store it as `run_kind`.

    Without --yes, `optimize` passes `UNAPPROVED_TUNE`, so that `inferenceos start` ignores the run.
    """
    with job.measuring(run_kind) as (runner, run):
        tuning = _Tune(job, run, SearchLog(runner, run), yes, fresh, fetch_draft)
        try:
            tuning.search_and_confirm()
        except Spoiled as error:
            tuning.early_outcome = ("inconclusive", str(error))
        finish_run(run, result := tuning.result(stopwatch), tuning.saved, job.dialogue)
        if run_kind == "tune" and tuning.search_result and not tuning.early_outcome:
            # This follows the save, so that an interruption here loses nothing.
            setup, pace = (
                result.setup if result.saved else tuning.baseline,
                tuning.search_result.pace,
            )
            timing = offer_prompt_cache(job, runner, setup, pace)
            spent = {"loads": runner.loads, "seconds": stopwatch.seconds} if timing else {}
            result = result.model_copy(update={"prompt_cache": timing, **spent})
        # Write the report last, so that a killed tune never reports a save that did not happen.
        return write_report("tune", result, job.settings.report_policy, job.dialogue)


class _Tune:
    def __init__(
        self, job: Job, run: Run, search_log: SearchLog, yes: bool, fresh: bool, fetch_draft: bool
    ) -> None:
        self.job, self.run, self.search_log = job, run, search_log
        self._yes, self._fresh, self._fetch_draft = yes, fresh, fetch_draft
        self._answers: dict[str, bool] = {}
        self._usable_builds = job.inputs.builds
        self._lost_features: dict[str, list[str]] = {}
        """For each other engine, the features of the user's engine that it lacks."""
        # This policy is replaced once the pilot has been compared with the stored baseline.
        self.policy = policy_for(
            job.inputs.options.effort, state="unknown", time=job.inputs.options.time_limit_seconds
        )
        self.baseline = job.start
        self.search_result: SearchResult | None = None
        self.verdicts: list[Verdict] = []
        self.saved: Saved | None = None
        self.early_outcome: tuple[Outcome, str] | None = None
        """The outcome and its reason, if the tune ended without the usual verdict."""
        self.search_seconds = self.estimated_seconds = 0.0

    def search_and_confirm(self) -> None:
        job, search_log = self.job, self.search_log
        baseline_pilot = first_that_loads(job.inputs, search_log)
        self.baseline = baseline_pilot.setup
        state = state_against_stored_baseline(job, self.run, baseline_pilot)
        self.policy = policy_from_pilot(job.inputs, baseline_pilot, state)
        search_log.limit_seconds = self.estimated_seconds = self.policy.limit_seconds
        if state in ("degraded", "severely degraded"):
            search_log.note(f"This setup is slower than its stored baseline ({state}).")
        inputs, self._lost_features = with_acceptable_engines(
            job.inputs, search_log, baseline_pilot
        )
        self._usable_builds = inputs.builds
        placer = placer_for(inputs, search_log.runner)
        self.search_result = self._reuse_earlier_tune(baseline_pilot) or search(
            inputs,
            search_log,
            self.policy,
            baseline_pilot,
            placer,
            hints_for(replace(job, inputs=inputs)),
            partial(offer_draft_model, job, search_log.note, self._fetch_draft),
        )
        self.search_seconds = search_log.elapsed
        finalists = self.search_result.finalists
        confirmer = Confirmer(
            inputs, search_log.runner, self.policy, baseline_pilot, self.search_result, placer
        )
        self.estimated_seconds += confirmer.seconds(finalists[0]) if finalists else 0
        self.verdicts = confirmer.confirm_in_order(finalists)
        self._ask_and_save(confirmer)

    def _ask_and_save(self, confirmer: Confirmer) -> None:
        """Save the winner if the user accepts all of its changes.

        If they accept only some, that combination must be confirmed before it is saved.
        """
        already_submitted = set()
        while winner := self._winner:
            self.job.dialogue.show(winner)
            if lost := self._lost_features.pop(winner.setup.engine, None):
                name = self.job.inputs.build_of(winner.setup).name
                self.search_log.note(f"Unlike your engine, {name} lacks: {'; '.join(lost)}.")
            accepted = self._ask_what_to_keep(winner.setup)
            if accepted == winner.setup:
                self.saved = saved_from(winner, self.job, self.run)
                return
            if accepted == self.baseline != self.job.start:
                # The starting setup does not run, and the user accepted only the fallback's
                # changes. Those need no confirmation, so go on to `_offer_fallback`.
                break
            if accepted == self.job.start or accepted in already_submitted:
                return
            self.job.dialogue.say(
                "That combination has not been measured, so it is confirmed first."
            )
            already_submitted.add(accepted)
            self.verdicts += confirmer.confirm_in_order([accepted])
        if self.baseline != self.job.start:
            self._offer_fallback()

    def _offer_fallback(self) -> None:
        """Offer the baseline in place of a starting setup that does not run."""
        if self.job.in_use and self.job.in_use.saved:
            self.search_log.note("To stop using the saved setup, run `inferenceos rollback`.")
        elif self._ask_what_to_keep(self.baseline) == self.baseline:
            # With nothing saved, `inferenceos start` serves the last tune's starting setup.
            self.run.replace_subject(self.job.subject.model_copy(update={"start": self.baseline}))

    def _reuse_earlier_tune(self, baseline_pilot: Trial) -> SearchResult | None:
        """Return a result to use in place of a search, or None if the last tune no longer holds.

        If that tune's winner was not saved, it is the only finalist. If there is nothing left to
        confirm, there is no finalist, and `early_outcome` is set.

        After an interrupted tune, the search runs again but reuses the finished trials.
        """
        # Nothing is reused if the setup has slowed down, or has no stored baseline.
        if self._fresh or self.policy.state != "normal":
            return None
        # An "estimate" holds only the engine's estimate of its memory, with no timings to reuse.
        if interrupted := [t for t in self.run.interrupted_trials() if t.purpose != "estimate"]:
            self.search_log.reuse(interrupted)
            self.search_log.note(
                f"Resuming an interrupted tune, which had finished {len(interrupted)} trials."
            )
            return None
        if self._fetch_draft and not self.job.inputs.drafts and sibling_of(self.job.inputs.model):
            return None  # The last tune may have run without --fetch-draft.
        stored = self.run.earlier_result()
        last = parsed(TuneResult, stored) if stored else None
        if last is None or last.outcome == "inconclusive" or baseline_pilot.setup != self.job.start:
            return None
        if last.setup == baseline_pilot.setup:
            self.early_outcome = (
                "retained",
                "nothing has changed since the last tune; --fresh searches again",
            )
            return SearchResult([], pace_of(baseline_pilot))
        if last.start != baseline_pilot.setup or last.saved or self._is_excluded(last.setup.engine):
            return None
        if _had_very_slow_baseline(last):
            # To confirm against such a baseline in reasonable time, we need a trial of it with its
            # large faults fixed. Only a search produces that, so search again.
            return None
        self.search_log.note(
            "The last tune's winner was not saved, so it goes straight to confirmation."
        )
        pilot = self.search_log.run_trial(last.setup, PILOT, "Loading the last tune's winner")
        if pilot.failure:
            return None
        self.search_log.steps += last.steps
        return SearchResult([last.setup], pace_of(pilot))

    def _is_excluded(self, engine: str) -> bool:
        return all(build.program != engine for build in self._usable_builds)

    @property
    def _winner(self) -> Verdict | None:
        return next((each for each in self.verdicts[-1:] if each.outcome == "improved"), None)

    def _ask_what_to_keep(self, setup: Setup) -> Setup:
        """Return the setup with only the changes that the user accepts. Ask about each once."""
        accepted: dict[str, Value | None] = {}
        for key, value in setup.changes_from(self.job.start).items():
            question = f"Apply {changes_text({key: value})} ({card_named(key).setting})?"
            if question not in self._answers:
                self._answers[question] = self._yes or self.job.dialogue.ask(question)
            accepted |= {key: value} if self._answers[question] else {}
        part = self.job.start.changed(accepted)
        return supported_part(part, self.job.inputs.build_of(part))[0]

    def _outcome(self) -> tuple[Outcome, str]:
        if self.early_outcome:
            return self.early_outcome
        if not self.verdicts and self.baseline != self.job.start:
            return "retained", "your setup does not run, and nothing beat the fallback that does"
        if not self.verdicts and self.search_log.ran_out_of_time:
            return "retained", "time ran out before anything better was found; try a larger --time"
        if not self.verdicts:
            return "retained", "nothing better was found"
        last = self.verdicts[-1]
        if last.outcome == "quality_regression":
            return "retained", f"the faster setup failed the quality gate ({last.reason})"
        return last.outcome, last.reason

    def result(self, stopwatch: Stopwatch) -> TuneResult:
        job, search_log = self.job, self.search_log
        winner = None if self.early_outcome else self._winner
        comparison = winner.comparison if winner else None
        engine_gain, settings_speedup = _split_gain(winner, search_log.steps)
        outcome, reason = self._outcome()
        set_by_cache = job.inputs.options.skipped_cards - job.settings.tune_options.skipped_cards
        confirmed = [comparison] if comparison else []
        is_conclusive = bool(confirmed) or outcome != "inconclusive"
        return TuneResult(
            outcome=outcome,
            reason=reason,
            speedup=comparison.speedup if comparison else None,
            saved=self.saved is not None,
            loads=search_log.runner.loads,
            seconds=stopwatch.seconds,
            model=str(job.inputs.model.path),
            workload=job.inputs.workload.name,
            goal=job.inputs.options.goal,
            state=self.policy.state,
            start=job.start,
            setup=winner.setup if winner else self.baseline,
            engine_gain=engine_gain,
            settings_speedup=settings_speedup,
            bandwidth_share=self.search_result.bandwidth_share if self.search_result else None,
            verdicts=tuple(self.verdicts),
            steps=tuple(search_log.steps),
            skipped=search_log.skipped | dict.fromkeys(set_by_cache, "the prompt cache sets it"),
            notes=tuple(search_log.notes),
            accounts=SearchSpending(
                policy=self.policy,
                estimated_seconds=self.estimated_seconds,
                search_seconds=self.search_seconds,
                trials=search_log.trials,
                resumed_trials=search_log.resumed,
                retries=search_log.runner.retries,
            ),
            ran_out_of_time=search_log.ran_out_of_time,
            payoff=stopwatch.payoff(confirmed if is_conclusive else None, [search_log.runner]),
        )


def _had_very_slow_baseline(result: TuneResult) -> bool:
    return any(
        (each.quality and each.quality.stand_in) or (each.comparison and each.comparison.is_partial)
        for each in result.verdicts
    )


def _split_gain(
    winner: Verdict | None, steps: Sequence[Step]
) -> tuple[float | None, Interval | None]:
    """Return the part of the gain that a new engine gave, and the part that the settings gave."""
    if not (winner and (comparison := winner.comparison)):
        return None, None
    changes, total = comparison.after.changes_from(comparison.before), comparison.speedup
    if ENGINE not in changes:
        return None, total
    if winner.against_defaults:
        # The winner was timed against the new engine's defaults, which isolates the settings' gain.
        settings = winner.against_defaults.speedup
        return total.estimate / settings.estimate, settings
    if changes.keys() == {ENGINE}:
        return total.estimate, None
    # Confirmation did not time the engine alone, so the search's figure is the only one.
    kept = [step for step in steps if ENGINE in step.changes and step.outcome == StepOutcome.KEPT]
    return (math.prod(step.measured or 1 for step in kept) if kept else None), None
