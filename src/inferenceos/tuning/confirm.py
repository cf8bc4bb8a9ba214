"""Decides whether a finalist may be saved, by checking memory, quality, speed and trade-offs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from inferenceos.cards import card_named, supported_part
from inferenceos.errors import EngineFailure
from inferenceos.measure.comparison import Comparison
from inferenceos.measure.experiment import Experiment
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.statistics import LOOKS, MIN_CONFIRMED_GAIN
from inferenceos.measure.trial import Trial
from inferenceos.setup import ENGINE, Setup, changes_text
from inferenceos.store.tune_result import Policy, Verdict
from inferenceos.tuning.experiment_planner import ExperimentPlanner
from inferenceos.tuning.gpu_placement import GpuPlacer, placer_for
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.pilot import PILOT, pace_of, pilot_request_seconds
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.quality_check import QualityCheck
from inferenceos.tuning.search import SearchResult
from inferenceos.tuning.trade_offs import trade_offs_in
from inferenceos.units import MIB, duration_text, size_text

_MAX_FINALISTS = 4
_USUAL_BLOCKS = 4
_SIMILAR_SPEED = 2.0  # Requests sized for one setup also suit another within this factor.
# A setup that crashes in the memory check is assumed to have lacked this much GPU memory.
_ASSUMED_SHORTFALL_BYTES = 512 * MIB


@dataclass(frozen=True)
class Confirmer:
    """Each check takes or returns a `Verdict`, which stays "improved" until a check fails."""

    inputs: TuneInputs
    runner: TrialRunner
    policy: Policy
    baseline_pilot: Trial
    """The pilot trial of the setup that a finalist must beat."""
    search_result: SearchResult
    placer: GpuPlacer

    @cached_property
    def planner(self) -> ExperimentPlanner:
        return ExperimentPlanner(
            self.inputs,
            self.runner,
            self.policy.confirming_pass_seconds,
            self.baseline_pilot,
            self.search_result,
        )

    def seconds(self, setup: Setup) -> float:
        """Estimate how long confirmation takes with the usual number of blocks."""
        pace, experiment = self.search_result.pace, self.planner.against_baseline(setup)
        blocks = min(LOOKS) if experiment.is_partial else _USUAL_BLOCKS
        seconds = blocks * experiment.block_seconds + self.quality_check.seconds(setup, pace)
        if self._defaults_differ(setup):
            # If the defaults are timed in the baseline's blocks, they add one trial to each.
            # Otherwise they need blocks of their own, with two trials each.
            share = 0.5 if self._shares_blocks(setup) else 1.0
            seconds += share * _USUAL_BLOCKS * self.planner.against(pace).block_seconds
        return seconds + 2 * self.policy.sustained_seconds

    @cached_property
    def quality_check(self) -> QualityCheck:
        fixed = self.search_result.pilot_after_fixes or self.baseline_pilot
        return QualityCheck(self.runner, self.inputs.identity, self.baseline_pilot, fixed)

    @property
    def _baseline_name(self) -> str:
        """The baseline is a fallback only if the user's own setup does not run."""
        is_users_setup = self.baseline_pilot.setup == self.inputs.start
        return "your setup" if is_users_setup else "the fallback setup"

    def _defaults_differ(self, setup: Setup) -> bool:
        """Return whether the engine's defaults differ from both the setup and the baseline.

        If they do, the setup must beat them too.
        """
        return self.inputs.defaults_of(setup) not in (setup, self.baseline_pilot.setup)

    def verdict(self, setup: Setup) -> Verdict:
        """Check one finalist's memory use, quality and speed, and stop at the first failure."""
        self.runner.dialogue.say(
            "Checking the answers and confirming the gain takes about "
            f"{duration_text(self.seconds(setup))}."
        )
        experiment = self.planner.against_baseline(setup)
        verdict = Verdict(setup=setup, outcome="improved", reason="")
        try:
            verdict = self._check_safety(setup, experiment)
            return (
                self._check_speed(verdict, experiment) if verdict.outcome == "improved" else verdict
            )
        except EngineFailure as error:
            return _with_outcome(verdict, "inconclusive", str(error))

    def _check_safety(self, setup: Setup, experiment: Experiment) -> Verdict:
        """Time the first block, and use its two loads to check memory and quality too."""
        status = self.runner.dialogue.status
        seconds = experiment.block_seconds
        seconds += self.quality_check.seconds(setup, self.search_result.pace)
        with self.runner.loader.keeping():
            status(f"Timing {self._baseline_name}, and recording its answers", seconds)
            experiment.time_first_block(self.baseline_pilot.setup)
            self.quality_check.prepare(setup)
            status("Timing the finalist, and filling its context if it uses a GPU", seconds / 2)
            failure = experiment.time_first_block(setup)
            verdict = self.check_memory(setup)
            if verdict.outcome != "improved":
                return verdict
            status("Checking the answers", seconds / 3)
            quality = self.quality_check.judge(setup)
        verdict = verdict.model_copy(update={"quality": quality})
        if not quality.passed:
            return _with_outcome(verdict, "quality_regression", quality.summary)
        return _with_outcome(verdict, "inconclusive", failure) if failure else verdict

    def check_memory(self, setup: Setup) -> Verdict:
        """Check that the setup loads, and leaves the GPU's reserve free with a full context."""
        plan = replace(PILOT, purpose="stress", stress=True, may_reuse_load=True)
        trial = self.runner.try_trial(setup, plan)
        if trial.failure:
            return Verdict(
                setup=setup,
                outcome="retained",
                reason=trial.failure,
                shortfall_bytes=_ASSUMED_SHORTFALL_BYTES,
            )
        verdict = Verdict(
            setup=setup,
            outcome="improved",
            reason="",
            stress=trial.stress,
            pilot_seconds=pilot_request_seconds(trial),
        )
        if trial.stress and trial.stress.free_bytes < self.placer.reserve_bytes:
            reason = (
                f"a full context leaves only {size_text(trial.stress.free_bytes)} free on the GPU"
            )
            shortfall = self.placer.reserve_bytes - trial.stress.free_bytes
            return _with_outcome(verdict, "retained", reason, shortfall_bytes=shortfall)
        return verdict

    def _check_speed(self, verdict: Verdict, experiment: Experiment) -> Verdict:
        """Time the setup against the baseline, against the defaults, and under sustained load."""
        before, setup = self.baseline_pilot.setup, verdict.setup
        comparisons = self._compare(experiment, setup)
        comparison = comparisons[before]
        verdict = _with_outcome(
            verdict, comparison.outcome, REASONS[comparison.outcome], comparison=comparison
        )
        if comparison.outcome != "improved" and comparison.slower_classes:
            return _with_outcome(
                verdict, "retained", f"the change slows {', '.join(comparison.slower_classes)}"
            )
        if comparison.outcome != "improved":
            return verdict
        if ineffective := _ineffective_cards(verdict):
            return _with_outcome(verdict, "retained", no_effect_reason(ineffective))
        trade_offs = list(trade_offs_in(comparison, self._baseline_name, self.search_result))
        if self._defaults_differ(setup) and (
            defaults := comparisons.get(self.inputs.defaults_of(setup))
            or self._against_defaults(setup)
        ):
            verdict = verdict.model_copy(update={"against_defaults": defaults})
            if defaults.outcome != "improved":
                return _with_outcome(verdict, "retained", "it did not beat the engine's defaults")
            trade_offs += trade_offs_in(defaults, "the defaults", self.search_result)
        if seconds := self.policy.sustained_seconds:
            self.runner.dialogue.status("Timing both setups under sustained load", 2 * seconds)
            gain = experiment.sustained_gain(before, setup, seconds)
            verdict = verdict.model_copy(update={"sustained_gain": gain})
            if gain <= 1:
                return _with_outcome(
                    verdict, "retained", "the gain did not last under sustained load"
                )
        return verdict.model_copy(update={"trade_offs": tuple(trade_offs)})

    def _compare(self, experiment: Experiment, setup: Setup) -> dict[Setup, Comparison]:
        """Compare the setup with the baseline, and if possible with the defaults too."""
        before, defaults = self.baseline_pilot.setup, self.inputs.defaults_of(setup)
        if self._shares_blocks(setup):
            failure = experiment.time_first_block(defaults)
            if not failure:
                return experiment.run_against({before: MIN_CONFIRMED_GAIN, defaults: 1.0}, setup)
        return {before: experiment.run(before, setup)}

    def _shares_blocks(self, setup: Setup) -> bool:
        """Return whether the engine's defaults can be timed in the same blocks as the baseline.

        A much slower baseline gets very short requests, and the defaults would finish those too
        quickly for an accurate timing.
        """
        slowdown = self.search_result.pace.decode / pace_of(self.baseline_pilot).decode
        return self._defaults_differ(setup) and slowdown < _SIMILAR_SPEED

    def _against_defaults(self, setup: Setup) -> Comparison | None:
        """Compare the setup with the engine's defaults, or return None if those do not run."""
        try:
            return self.planner.against(self.search_result.pace).run(
                self.inputs.defaults_of(setup), setup, minimum=1.0
            )
        except EngineFailure:
            if self.runner.try_trial(self.inputs.defaults_of(setup), PILOT).failure:
                return None
            raise

    def confirm_in_order(self, finalists: Sequence[Setup]) -> list[Verdict]:
        """Confirm up to four finalists, or repaired versions of them, and return every verdict.

        It stops when one passes or shows no gain, so the last verdict is the deciding one.
        If an "improved" verdict has trade-offs, the user has accepted them.
        """
        queue, verdicts, baseline = list(finalists), list[Verdict](), self.baseline_pilot.setup
        while queue and len(verdicts) < _MAX_FINALISTS:
            setup = queue.pop(0)
            if setup == baseline or any(each.setup == setup for each in verdicts):
                continue
            verdicts.append(verdict := self._with_users_consent(self.verdict(setup)))
            if verdict.outcome == "improved":
                break
            changes = changes_text(setup.changes_from(baseline))
            self.runner.dialogue.say(f"Not keeping {changes}: {verdict.reason}.")
            queue = self._setups_to_try_after(verdict, queue)
        return verdicts

    def _with_users_consent(self, verdict: Verdict) -> Verdict:
        """Ask about a winner's trade-offs, and reject it unless the user accepts them."""
        if verdict.outcome != "improved" or not verdict.trade_offs:
            return verdict
        dialogue, losses = self.runner.dialogue, "; ".join(verdict.trade_offs)
        dialogue.show(verdict)
        if dialogue.ask(f"It is faster overall, but {losses}. Accept that trade-off?"):
            return verdict
        return _with_outcome(verdict, "retained", f"its trade-off was not accepted ({losses})")

    def _setups_to_try_after(self, rejected: Verdict, waiting: list[Setup]) -> list[Setup]:
        """Return the new queue. If the fault can be fixed, the fixed setup comes first."""
        setup, baseline = rejected.setup, self.baseline_pilot.setup
        if rejected.trade_offs:
            comparisons = (rejected.comparison, rejected.against_defaults)
            slows_generation = any(each and each.generation_loss for each in comparisons)
            return (
                self.placer.middle_grounds(setup, baseline) if slows_generation else []
            ) + waiting
        if rejected.shortfall_bytes:
            return [self.placer.fitted(setup, rejected.shortfall_bytes), *waiting]
        if rejected.outcome == "quality_regression":
            return [self.placer.fitted(self._without_riskiest_change(setup)), *waiting]
        if ineffective := _ineffective_cards(rejected):
            return [setup.changed({key: baseline.get(key) for key in ineffective}), *waiting]
        if rejected.against_defaults:
            # It beat the baseline, but then lost to the defaults or under sustained load. The
            # defaults themselves may still beat the baseline.
            return [self.inputs.defaults_of(setup)]
        if rejected.comparison and not _only_slows_a_class(rejected.comparison):
            # Its gain was not proven, or did not last under sustained load. Testing more finalists
            # would raise the chance of a false positive.
            return []
        return waiting

    def _without_riskiest_change(self, setup: Setup) -> Setup:
        """Undo the change that is most likely to have altered the answers."""
        undo = self.baseline_pilot.setup.changes_from(setup)
        riskiest = max(undo, key=lambda key: (card_named(key).quality_risk, key != ENGINE))
        safer = setup.changed({riskiest: undo[riskiest]})
        return supported_part(safer, self.inputs.build_of(safer))[0]


def no_effect_reason(idle_cards: Sequence[str]) -> str:
    return f"the engine's counters show that {', '.join(idle_cards)} had no effect"


def _ineffective_cards(verdict: Verdict) -> tuple[str, ...]:
    """Return the changed cards that had no effect, if the setup was confirmed as faster."""
    comparison = verdict.comparison
    # A partial comparison's few tokens give speculation no chance to show an effect.
    is_reliable = comparison and comparison.outcome == "improved" and not comparison.is_partial
    return comparison.idle_cards if comparison and is_reliable else ()


def _only_slows_a_class(comparison: Comparison) -> bool:
    """Return whether the setup looked fast enough overall, but slowed a class of requests."""
    return comparison.speedup.estimate >= MIN_CONFIRMED_GAIN and bool(comparison.slower_classes)


def _with_outcome(verdict: Verdict, outcome: str, reason: str, **fields: object) -> Verdict:
    return verdict.model_copy(update={"outcome": outcome, "reason": reason, **fields})


REASONS = {
    "improved": "the gain was confirmed on fresh prompts",
    "retained": "fresh runs did not show a gain of at least 5%",
    "inconclusive": "the runs varied too much to be sure of the gain",
}


def confirmer_for(inputs: TuneInputs, runner: TrialRunner, setup: Setup) -> Confirmer:
    """Build a confirmer for a setup that no search has timed, by running both pilot trials."""
    before, after = (runner.run_together([each], PILOT)[0] for each in (inputs.start, setup))
    policy = policy_for(inputs.options.effort, "unknown")
    search_result = SearchResult([setup], pace_of(after))
    return Confirmer(inputs, runner, policy, before, search_result, placer_for(inputs, runner))
