"""Decides whether a finalist may be saved: quality, then speed, then trade-offs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from inferenceos.cards import Risk, card_named, supported_part
from inferenceos.errors import EngineFailure
from inferenceos.measure.experiment import CLASS_LOSS, Comparison, Experiment
from inferenceos.measure.quality import Gate, Quality
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.statistics import LOOKS, MINIMUM_GAIN
from inferenceos.measure.trial import Trial, figures
from inferenceos.measure.workloads.workload import Pace
from inferenceos.prediction.speculation import tally_of_counters
from inferenceos.setup import ENGINE, Setup, changes_text
from inferenceos.store.tune_result import Policy, Verdict
from inferenceos.tuning.gpu_placement import GpuPlacer, placer_for
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.pilot import PILOT, pace_of, pilot_seconds
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.search import SearchResult, sized
from inferenceos.units import MIB, duration_text, size_text

_ATTEMPTS = 4
_SHORTFALL_OF_A_CRASH = 512 * MIB


@dataclass(frozen=True)
class Confirmer:
    inputs: TuneInputs
    runner: TrialRunner
    policy: Policy
    baseline: Trial
    """The pilot trial of the setup that the user has now."""
    search_result: SearchResult
    placer: GpuPlacer

    def experiment(self, against: Pace) -> Experiment:
        """Requests are sized for the slower side, so that a crawling one gets short ones."""
        paces = (against, self.search_result.pace)
        workload = sized(
            self.inputs,
            min(paces, key=lambda pace: pace.generating),
            self.policy.confirming_pass_seconds,
        )
        seconds = sum(map(workload.pass_seconds, paces))
        load = self.baseline.seconds - self.baseline.replies["pilot"][0].seconds
        options = self.inputs.options
        return Experiment(self.runner, workload, options.goal, seconds, load, options.concurrency)

    def seconds(self, setup: Setup) -> float:
        """If the verdict comes at the first look."""
        blocks = self.experiment(pace_of(self.baseline)).block_seconds
        if self._defaults_differ(setup):
            blocks += self.experiment(self.search_result.pace).block_seconds
        gate = self._gate(self.baseline.setup).seconds(setup, self.search_result.pace)
        return gate + min(LOOKS) * blocks + 2 * self.policy.sustained_seconds

    def quality(self, setup: Setup) -> Quality:
        gate = self._gate(self.baseline.setup)
        self.runner.dialogue.status(
            "Checking the answers", gate.seconds(setup, self.search_result.pace)
        )
        quality = gate.judge(setup)
        lossy = any(card_named(key).quality_risk == Risk.LOSSY for key, _ in gate.baseline.settings)
        if not quality.passed and lossy:
            # Leaving a lossy setting moves the answers too, but towards the engine's own.
            second = self._gate(gate.baseline.defaults()).judge(setup)
            return second if second.passed else quality
        return quality

    def _gate(self, baseline: Setup) -> Gate:
        return Gate(self.runner, baseline, pace_of(self.baseline), self.inputs.identity)

    def _defaults_differ(self, setup: Setup) -> bool:
        return self.inputs.defaults_of(setup) not in (setup, self.baseline.setup)

    def verdict(self, setup: Setup) -> Verdict:
        self.runner.dialogue.say(
            "Checking the answers and confirming the gain takes about "
            f"{duration_text(self.seconds(setup))}."
        )
        verdict = self.on_memory(setup)
        if verdict.outcome != "improved":
            return verdict
        quality = self.quality(setup)
        verdict = verdict.model_copy(update={"quality": quality})
        if not quality.passed:
            return _ruled(verdict, "quality_regression", quality.summary)
        try:
            return self._on_speed(verdict)
        except EngineFailure as error:
            return _ruled(verdict, "inconclusive", str(error))

    def on_memory(self, setup: Setup) -> Verdict:
        self.runner.dialogue.status(
            "Loading the finalist, and filling its context if it uses a GPU"
        )
        trial = self.runner.trial(setup, replace(PILOT, purpose="stress", stress=True))
        if trial.failure:
            return Verdict(
                setup=setup,
                outcome="retained",
                reason=trial.failure,
                shortfall_bytes=_SHORTFALL_OF_A_CRASH,
            )
        verdict = Verdict(
            setup=setup,
            outcome="improved",
            reason="",
            stress=trial.stress,
            pilot_seconds=pilot_seconds(trial),
        )
        if trial.stress and trial.stress.free_bytes < self.placer.reserve_bytes:
            reason = f"a full context leaves only {size_text(trial.stress.free_bytes)} on the GPU"
            shortfall = self.placer.reserve_bytes - trial.stress.free_bytes
            return _ruled(verdict, "retained", reason, shortfall_bytes=shortfall)
        return verdict

    def _on_speed(self, verdict: Verdict) -> Verdict:
        before, setup = self.baseline.setup, verdict.setup
        experiment = self.experiment(pace_of(self.baseline))
        comparison = experiment.run(before, setup)
        verdict = _ruled(
            verdict, comparison.outcome, REASONS[comparison.outcome], comparison=comparison
        )
        if comparison.outcome != "improved" and comparison.slower_classes:
            return _ruled(verdict, "retained", f"it slows {', '.join(comparison.slower_classes)}")
        if comparison.outcome != "improved":
            return verdict
        if idle := comparison.idle_cards:
            return _ruled(verdict, "retained", no_effect_reason(idle))
        trade_offs = self._trade_offs(comparison, "your setup")
        if self._defaults_differ(setup) and (defaults := self._against_defaults(setup)):
            verdict = verdict.model_copy(update={"against_defaults": defaults})
            if defaults.outcome != "improved":
                return _ruled(verdict, "retained", "it did not beat the engine's defaults")
            trade_offs += self._trade_offs(defaults, "the defaults")
        if seconds := self.policy.sustained_seconds:
            self.runner.dialogue.status("Timing both on a warm machine", 2 * seconds)
            gain = experiment.sustained_gain(before, setup, seconds)
            verdict = verdict.model_copy(update={"sustained_gain": gain})
            if gain <= 1:
                return _ruled(verdict, "retained", "the gain did not last on a warm machine")
        return verdict.model_copy(update={"trade_offs": trade_offs})

    def _against_defaults(self, setup: Setup) -> Comparison | None:
        """None if the defaults cannot run this model."""
        try:
            return self.experiment(self.search_result.pace).run(
                self.inputs.defaults_of(setup), setup, minimum=1.0
            )
        except EngineFailure:
            if self.runner.trial(self.inputs.defaults_of(setup), PILOT).failure:
                return None
            raise

    def _trade_offs(self, comparison: Comparison, against: str) -> tuple[str, ...]:
        gains = {name: each["request_seconds"].gain for name, each in comparison.classes.items()}
        found = [
            f"{name} requests take {1 / gains[name].estimate - 1:.0%} longer than with {against}"
            for name in comparison.slower_classes
        ]
        cost = self.search_result.pass_cost
        if cost and cost.curve.seconds:
            for name in comparison.classes.keys() - set(comparison.slower_classes):
                old, new = (
                    [r for b in comparison.blocks for r in b[side].replies[name]] for side in (0, 1)
                )
                plain = figures(old, old)
                was, now = (
                    cost.figures(plain, tally_of_counters(replies, setup)).seconds
                    for replies, setup in ((old, comparison.before), (new, comparison.after))
                )
                if was / now * self.search_result.race_gain < CLASS_LOSS:
                    found.append(
                        f"{name} requests take {now / was - 1:.0%} longer than with {against} "
                        "(predicted from the engine's draft counters)"
                    )
        return tuple(found)

    def best_of(self, finalists: Sequence[Setup]) -> list[Verdict]:
        """Every verdict given, the deciding one last. An "improved" there has no open trade-off."""
        queue, verdicts = list(finalists), list[Verdict]()
        while queue and len(verdicts) < _ATTEMPTS:
            if (setup := queue.pop(0)) == self.baseline.setup or any(
                v.setup == setup for v in verdicts
            ):
                continue
            verdict = self.verdict(setup)
            if verdict.outcome == "improved" and verdict.trade_offs and not self._takes(verdict):
                verdict = _ruled(verdict, "retained", "vetoed: " + "; ".join(verdict.trade_offs))
            elif verdict.shortfall_bytes:
                queue.insert(0, self.placer.fitted(setup, verdict.shortfall_bytes))
            elif verdict.outcome == "quality_regression":
                queue.insert(0, self.placer.fitted(self._safer(setup)))
            elif idle := _idle_cards_of_a_winner(verdict):
                queue.insert(0, setup.changed({key: self.baseline.setup.get(key) for key in idle}))
            elif verdict.against_defaults and verdict.outcome != "improved":
                queue = [self.inputs.defaults_of(setup)]
            elif verdict.comparison and not _stopped_by_veto(verdict.outcome, verdict.comparison):
                # Another finalist after a fair "no" would be a second chance at a false "yes".
                queue = []
            verdicts.append(verdict)
            if verdict.outcome != "improved":
                changes = changes_text(setup.changes_from(self.baseline.setup))
                self.runner.dialogue.say(f"Not keeping {changes}: {verdict.reason}.")
        return verdicts

    def _takes(self, verdict: Verdict) -> bool:
        self.runner.dialogue.show(verdict)
        return self.runner.dialogue.ask(
            f"It is faster overall, but {'; '.join(verdict.trade_offs)}. Take it?"
        )

    def _safer(self, setup: Setup) -> Setup:
        """Without the change that is likeliest to have moved the answers."""
        undo = self.baseline.setup.changes_from(setup)
        riskiest = max(undo, key=lambda key: (card_named(key).quality_risk, key != ENGINE))
        safer = setup.changed({riskiest: undo[riskiest]})
        return supported_part(safer, self.inputs.build_of(safer))[0]


def no_effect_reason(idle_cards: Sequence[str]) -> str:
    return f"the engine's counters show that {', '.join(idle_cards)} had no effect"


def _idle_cards_of_a_winner(verdict: Verdict) -> tuple[str, ...]:
    found = verdict.comparison
    return found.idle_cards if found and found.outcome == "improved" else ()


def _stopped_by_veto(outcome: str, found: Comparison) -> bool:
    promising = found.speedup.estimate >= MINIMUM_GAIN
    return promising and outcome != "improved" and bool(found.slower_classes)


def _ruled(verdict: Verdict, outcome: str, reason: str, **more: object) -> Verdict:
    return verdict.model_copy(update={"outcome": outcome, "reason": reason, **more})


REASONS = {
    "improved": "the gain was confirmed on fresh prompts",
    "retained": "fresh runs showed no gain of 5%",
    "inconclusive": "the runs varied too much to be sure of the gain",
}


def confirmer_for(inputs: TuneInputs, runner: TrialRunner, setup: Setup) -> Confirmer:
    """For one change that no search has timed."""
    before, after = (runner.trials([each], PILOT)[0] for each in (inputs.start, setup))
    policy, search_result = (
        policy_for(inputs.options.effort, "unknown"),
        SearchResult([setup], pace_of(after)),
    )
    return Confirmer(inputs, runner, policy, before, search_result, placer_for(inputs, runner))
