"""Reports whether a run was worth its time. That never affects whether a setup is saved."""

import math
import time
from collections.abc import Mapping, Sequence

from inferenceos import clock
from inferenceos.dialogue import Dialogue
from inferenceos.measure.comparison import Comparison
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.statistics import MIN_CONFIRMED_GAIN
from inferenceos.store.tune_result import Payoff

_MAX_OVERHEAD, _MAX_DISTORTION = 0.2, 0.25
_METRICS = ("throughput", "latency", "memory")


def payoff(
    before: Mapping[str, float],
    after: Mapping[str, float],
    seconds: float,
    overhead: float,
    distortion: float,
) -> Payoff:
    """Compare `before` and `after` on the first metric that both have.

    Throughput is in requests per second, latency in seconds, and memory in bytes.
    `overhead` is our own CPU time outside timed requests, as a share of the run. `distortion` is
    our CPU time during them, as a share of their time, since that skews the timings.
    """
    metric = next((name for name in _METRICS if before.get(name) and after.get(name)), None)
    gain = metric and after[metric] / before[metric]
    gain = 1 / gain if gain and metric != "throughput" else gain or None
    seconds_saved = 1 / before[metric] - 1 / after[metric] if metric == "throughput" else 0
    if gain is None or distortion > _MAX_DISTORTION:
        verdict = "insufficient evidence"
    elif overhead > _MAX_OVERHEAD:
        verdict = "overhead-dominant"  # Too much of the run went on our own work.
    else:
        verdict = "beneficial" if gain >= MIN_CONFIRMED_GAIN else "neutral"
    return Payoff(
        verdict=verdict,
        metric=metric,
        gain=gain,
        overhead=overhead,
        distortion=distortion,
        break_even_requests=math.ceil(seconds / seconds_saved) if seconds_saved > 0 else None,
    )


class Stopwatch:
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue = dialogue
        self._started, self._cpu = clock.now(), time.process_time()
        self._waited = dialogue.waited_seconds

    @property
    def seconds(self) -> float:
        return clock.now() - self._started

    def payoff(
        self, confirmed: Sequence[Comparison] | None, runners: Sequence[TrialRunner]
    ) -> Payoff:
        """Return the payoff of the run so far.

        `confirmed` holds the comparison of each kept change, in order. It is empty if
        nothing was faster, and None if the run reached no conclusion.
        """
        seconds = self.seconds - (self._dialogue.waited_seconds - self._waited)
        timed_seconds = sum(runner.timed_seconds for runner in runners)
        timed_cpu = sum(runner.timed_cpu_seconds for runner in runners)
        own_cpu_seconds = time.process_time() - self._cpu - timed_cpu
        before = {} if confirmed is None else {"throughput": 1.0}
        after = dict(before)
        if confirmed:
            times = [each.metrics["request_seconds"] for each in confirmed]
            before["throughput"] = 1 / times[0].before.estimate
            after["throughput"] = before["throughput"] * math.prod(t.gain.estimate for t in times)
        distortion = timed_cpu / timed_seconds if timed_seconds else 0.0
        return payoff(before, after, seconds, own_cpu_seconds / seconds, distortion)
