"""Chooses the setup that a finalist's answers are compared with, and runs the quality gate."""

import contextlib
from dataclasses import replace

from inferenceos.cards import Risk, card_named
from inferenceos.errors import EngineFailure
from inferenceos.measure.quality import Gate, Quality
from inferenceos.measure.quality.exercises import EXERCISES
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.workload import Pace
from inferenceos.setup import Setup, changes_text
from inferenceos.tuning.pilot import pace_of

# A stand-in is used if the baseline's answers would take this long, and this many times as long as
# the stand-in's.
_LONG_WAIT_SECONDS, _STAND_IN_GAIN = 150, 4


class QualityCheck:
    """Compares a finalist's answers with the baseline's, or with those of a stand-in.

    A stand-in is the baseline with its large faults fixed. It is used when the baseline is so slow
    that the whole gate would take minutes. The baseline then writes only one passage, as a spot
    check. If the finalist does not match it, the whole gate runs on the baseline after all.
    """

    def __init__(self, runner: TrialRunner, identity: str, baseline: Trial, fixed: Trial) -> None:
        """`baseline` and `fixed` are the pilot trials before and after fixing large faults."""
        self._gate = Gate(runner, baseline.setup, pace_of(baseline), identity)
        self._stand_in_gate = Gate(runner, fixed.setup, pace_of(fixed), identity)

    def seconds(self, setup: Setup, pace: Pace) -> float:
        if self._uses_stand_in(setup):
            return self._gate.spot_seconds + self._stand_in_gate.seconds(setup, pace)
        return self._gate.seconds(setup, pace)

    def prepare(self, setup: Setup) -> None:
        """Get the answers that the setup will be compared with, starting with the baseline's."""
        # `spot_passage` is lazy: its first use makes the baseline write the passage. If that
        # fails, the whole gate runs on the baseline.
        if self._uses_stand_in(setup) and self._gate.spot_passage:
            self._stand_in_gate.prepare(setup)
        else:
            self._gate.prepare(setup)

    def judge(self, setup: Setup) -> Quality:
        if self._uses_stand_in(setup) and (quality := self._judge_with_stand_in(setup)):
            return quality
        quality = self._gate.judge(setup)
        if not quality.passed and _is_lossy(baseline := self._gate.baseline):
            # Removing a lossy setting also changes the answers, but for the better. So the setup
            # may pass by matching the engine's defaults instead.
            with contextlib.suppress(EngineFailure):  # The defaults may not fit in memory.
                second = replace(self._gate, baseline=baseline.defaults()).judge(setup)
                if second.passed:
                    return second.model_copy(update={"against_defaults": True})
        return quality

    def _judge_with_stand_in(self, setup: Setup) -> Quality | None:
        """Return None if the whole gate must run on the baseline after all."""
        spot_check = self._gate.spot_check(setup)
        if spot_check is None or not spot_check.passed:
            return spot_check
        quality = self._stand_in_gate.judge(setup)
        # An exercise that both the finalist and the stand-in fail is "not judged". The real
        # baseline might pass that exercise, so it must be asked.
        failed_by_both = (
            c for c in quality.checks if c.name in EXERCISES and c.result == "not judged"
        )
        if quality.baseline_broken or any(failed_by_both):
            return None
        changes = changes_text(self._stand_in_gate.baseline.changes_from(self._gate.baseline))
        checks = quality.checks + spot_check.checks
        return quality.model_copy(update={"checks": checks, "stand_in": changes})

    def _uses_stand_in(self, setup: Setup) -> bool:
        baseline, stand_in = self._gate.baseline, self._stand_in_gate.baseline
        # A change of engine or a lossy setting can alter the answers. If the stand-in had that
        # change too, the gate would not see its effect.
        if stand_in.engine != baseline.engine or (_is_lossy(stand_in) and not _is_lossy(baseline)):
            return False
        slow, fast = (gate.reference_seconds(setup) for gate in (self._gate, self._stand_in_gate))
        return slow > max(_LONG_WAIT_SECONDS, _STAND_IN_GAIN * fast)


def _is_lossy(setup: Setup) -> bool:
    return any(card_named(key).quality_risk == Risk.LOSSY for key, _ in setup.settings)
