"""Detects a slowdown from the timings of clients' requests. It sends no requests itself."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from inferenceos.measure.trial import Figures, Trial, figures_by_class
from inferenceos.serving.traffic import Sample

# An answer is slow at this fraction of its baseline speed, or less.
SLOW = 0.75
_LEAST_SAMPLES = 5
# Prompt depth barely affects decode speed below a few hundred tokens. Beyond that, depths within a
# factor of 2 are comparable.
_DEPTH_FLOOR, _SIMILAR_DEPTH_RATIO = 256, 2


class Point(NamedTuple):
    depth: float
    token_seconds: float


class Slowdown(NamedTuple):
    generating: float
    expected: float
    busy_share: float
    """The fraction of the time that the engine spent decoding."""


def points_of(trials: Iterable[Trial]) -> list[Point]:
    """Return the median depth and seconds per token of each request class."""
    by_class: dict[str, list[Figures]] = defaultdict(list)
    for trial in trials:
        for name, each in figures_by_class(trial).items():
            by_class[name] += [each] if each.token_seconds else []
    return [
        Point(median(f.depth for f in group), median(f.token_seconds for f in group))
        for group in by_class.values()
        if group
    ]


class SpeedWatch:
    def __init__(self, tuned: Sequence[Point], lasting_seconds: float) -> None:
        self._points, self._lasting_seconds = list(tuned), lasting_seconds
        self._learning: dict[int, list[Sample]] = defaultdict(list)
        self._slow: deque[tuple[Sample, float]] = deque(maxlen=1000)
        self._slow_since = 0.0

    def expected_seconds(self, depth: int) -> float | None:
        """Return the seconds per token of the slowest class at a similar depth.

        The slowest is used because speculation speeds up only some kinds of text.
        """
        alike = (
            point.token_seconds
            for point in self._points
            if 1 / _SIMILAR_DEPTH_RATIO
            <= (depth + _DEPTH_FLOOR) / (point.depth + _DEPTH_FLOOR)
            <= _SIMILAR_DEPTH_RATIO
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
        """Take the baseline from the first few answers, at a depth that no tune has measured."""
        group = self._learning[int(math.log2(sample.depth + _DEPTH_FLOOR))]
        group.append(sample)
        if len(group) == _LEAST_SAMPLES:
            depth = median(each.depth for each in group)
            self._points.append(Point(depth, median(each.token_seconds for each in group)))

    def forget_slow_answers(self) -> None:
        self._slow.clear()

    @property
    def slowdown(self) -> Slowdown | None:
        """The current slowdown, if enough consecutive answers have been slow for long enough."""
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
