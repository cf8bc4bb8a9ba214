"""Decides from live timings whether a service has become slow. It runs nothing."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from inferenceos.measure.trial import Figures, Trial, figures_by_class
from inferenceos.serving.traffic import Sample

SLOW = 0.75
_LEAST_SAMPLES = 5
# Depth adds little until it is in the hundreds; past that, prompts within a factor of 2 are alike.
_DEPTH_FLOOR, _ALIKE = 256, 2


class Point(NamedTuple):
    depth: float
    token_seconds: float


class Slowdown(NamedTuple):
    generating: float
    expected: float
    busy_share: float
    """Of the time, spent generating."""


def points_of(trials: Iterable[Trial]) -> list[Point]:
    """One for each class of the workload."""
    by_class: dict[str, list[Figures]] = defaultdict(list)
    for trial in trials:
        for name, each in figures_by_class(trial, trial).items():
            by_class[name] += [each] if each.token_seconds else []
    return [
        Point(median(f.depth for f in seen), median(f.token_seconds for f in seen))
        for seen in by_class.values()
        if seen
    ]


class SpeedWatch:
    def __init__(self, tuned: Sequence[Point], lasting_seconds: float) -> None:
        self._points, self._lasting_seconds = list(tuned), lasting_seconds
        self._learning: dict[int, list[Sample]] = defaultdict(list)
        self._slow: deque[tuple[Sample, float]] = deque(maxlen=1000)
        self._slow_since = 0.0

    def expected_seconds(self, depth: int) -> float | None:
        """The slowest class at like depth, since speculation speeds up only some text."""
        alike = (
            point.token_seconds
            for point in self._points
            if 1 / _ALIKE <= (depth + _DEPTH_FLOOR) / (point.depth + _DEPTH_FLOOR) <= _ALIKE
        )
        return max(alike, default=None)

    def add(self, sample: Sample) -> None:
        if (expected := self.expected_seconds(sample.depth)) is None:
            self._learn(sample)
        elif expected / sample.token_seconds > SLOW:
            self._slow.clear()
        else:
            self._slow_since = self._slow_since if self._slow else sample.at - sample.seconds
            self._slow.append((sample, expected))

    def _learn(self, sample: Sample) -> None:
        """Where no tune has measured, the first few answers set the baseline."""
        seen = self._learning[int(math.log2(sample.depth + _DEPTH_FLOOR))]
        seen.append(sample)
        if len(seen) == _LEAST_SAMPLES:
            depth = median(each.depth for each in seen)
            self._points.append(Point(depth, median(each.token_seconds for each in seen)))

    def forget_slow_answers(self) -> None:
        self._slow.clear()

    @property
    def slowdown(self) -> Slowdown | None:
        """Every answer has been slow, for long enough."""
        if len(self._slow) < _LEAST_SAMPLES:
            return None
        if self._slow[-1][0].at - self._slow_since < self._lasting_seconds:
            return None
        first, last = self._slow[0][0], self._slow[-1][0]
        return Slowdown(
            generating=1 / median(sample.token_seconds for sample, _ in self._slow),
            expected=1 / median(expected for _, expected in self._slow),
            busy_share=sum(s.seconds for s, _ in self._slow) / (last.at - first.at + first.seconds),
        )
