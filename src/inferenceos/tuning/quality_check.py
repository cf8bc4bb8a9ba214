"""Chooses the setup that a finalist's answers are compared with, and runs the quality gate."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from inferenceos.cards import Risk, card_named
from inferenceos.errors import EngineFailure
from inferenceos.measure.quality import Gate, Quality
from inferenceos.measure.quality.exercises import EXERCISES
from inferenceos.measure.quality.gate import MAX_DIVERGENCE, Check
from inferenceos.measure.quality.probes import (
    Trace,
    divergence,
    passages,
    reader_for,
    teacher_force,
    trace,
)
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.workload import Pace
from inferenceos.setup import Setup, changes_text
from inferenceos.tuning.pilot import pace_of

# A stand-in is used if the baseline would take this long, and this many times as long as it does.
_LONG_WAIT_SECONDS, _STAND_IN_GAIN = 150, 4
_SPOT_TOKENS, _SPOT_PROMPT_TOKENS = 36, 40


@dataclass
class QualityCheck:
    """A very slow baseline writes only one passage, which the finalist must match. The whole
    gate then runs against a stand-in, which is the baseline with its large faults fixed.
    """

    runner: TrialRunner
    identity: str
    baseline: Trial
    repaired: Trial
    """The pilot trial after the large faults were fixed."""

    def seconds(self, setup: Setup, pace: Pace) -> float:
        if not self._has_stand_in(setup):
            return self._gate(self.baseline).seconds(setup, pace)
        spot_seconds = pace_of(self.baseline).seconds(_SPOT_PROMPT_TOKENS, _SPOT_TOKENS)
        return spot_seconds + self._gate(self.repaired).seconds(setup, pace)

    def prepare(self, setup: Setup) -> None:
        """Get the answers that the setup will be compared with, starting with the baseline's."""
        uses_stand_in = self._has_stand_in(setup) and self._spot_trace
        self._gate(self.repaired if uses_stand_in else self.baseline).prepare(setup)

    def judge(self, setup: Setup) -> Quality:
        if self._has_stand_in(setup) and (quality := self._judge_with_stand_in(setup)):
            return quality
        quality = self._gate(self.baseline).judge(setup)
        if not quality.passed and _is_lossy(before := self.baseline.setup):
            # Removing a lossy setting also changes the answers, but for the better. So the setup
            # may pass by matching the engine's defaults instead.
            gate = Gate(self.runner, before.defaults(), pace_of(self.baseline), self.identity)
            against_defaults = gate.judge(setup)
            return against_defaults if against_defaults.passed else quality
        return quality

    def _judge_with_stand_in(self, setup: Setup) -> Quality | None:
        """Return None if only the baseline itself can decide."""
        try:
            spot_check = self._spot_check(setup)
        except EngineFailure as error:
            return Quality(checks=(Check(name="survives", result="failed", detail=str(error)),))
        if not spot_check:
            return None
        quality = self._gate(self.repaired).judge(setup)
        # The gate excuses a fault that the stand-in shares, but the baseline may not have it.
        excused = (c for c in quality.checks if c.name in EXERCISES and c.result == "not judged")
        if quality.baseline_broken or any(excused):
            return None
        changes = changes_text(self.repaired.setup.changes_from(self.baseline.setup))
        checks = (*quality.checks, spot_check)
        return quality.model_copy(update={"checks": checks, "stand_in": changes})

    def _gate(self, pilot: Trial) -> Gate:
        return Gate(self.runner, pilot.setup, pace_of(pilot), self.identity)

    def _has_stand_in(self, setup: Setup) -> bool:
        slow, fast = (
            self._gate(each).reference_seconds(setup) for each in (self.baseline, self.repaired)
        )
        before, after = self.baseline.setup, self.repaired.setup
        # Another engine or a lossy setting is what the gate must judge, so neither may stand in.
        is_alike = before.engine == after.engine and _is_lossy(before) >= _is_lossy(after)
        return is_alike and slow > max(_LONG_WAIT_SECONDS, _STAND_IN_GAIN * fast)

    @cached_property
    def _spot_trace(self) -> Trace | None:
        """The baseline's passage. Each further prompt could take it half a minute."""
        with contextlib.suppress(EngineFailure), self.runner.load(self.baseline.setup) as server:
            return trace(server, passages(_SPOT_TOKENS)[0].request)
        return None

    def _spot_check(self, setup: Setup) -> Check | None:
        """Return None unless the setup matches the baseline's passage.

        So few positions cannot reject a setup. The whole gate must then run on the baseline.
        """
        values: list[float] = []
        if passage := self._spot_trace:
            with self.runner.load(setup) as server:
                reader = reader_for(server, (self.baseline.setup, setup), self.runner.builds)
                forced = teacher_force(reader, passage.prompt, passage.tokens)
                values += map(divergence, passage.distributions, forced)
        if not values or fmean(values) > MAX_DIVERGENCE:
            return None
        detail = f"{fmean(values):.4f} over {len(values)} positions, limit {MAX_DIVERGENCE}"
        return Check(name="divergence from the slow setup", result="passed", detail=detail)


def _is_lossy(setup: Setup) -> bool:
    return any(card_named(key).quality_risk == Risk.LOSSY for key, _ in setup.settings)
