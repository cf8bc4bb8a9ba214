"""Decides whether the machine was steady enough for a timing to count."""

from collections.abc import Sequence
from itertools import groupby

from inferenceos.engines import Loaded, Reply
from inferenceos.errors import InferenceOSError
from inferenceos.machine.readings import Reading
from inferenceos.models import Model
from inferenceos.options import ValidityRules

# No memory reaches these bandwidths, in bytes a second. They exceed those of the largest CPU caches
# and the fastest GPUs.
_HOST_CEILING, _DEVICE_CEILING = 5e12, 50e12


class Spoiled(InferenceOSError):
    """A trial was spoiled every time that it was tried."""


class NoiseCheck:
    """Compares each trial's readings with the idle machine's, and with the best CPU clock yet."""

    def __init__(self, rules: ValidityRules, idle: Reading) -> None:
        self.rules = rules
        self._idle = idle
        self._best_clock = 0.0

    def objection(self, readings: Sequence[Reading]) -> str | None:
        """Return the reason why the trial is spoiled, or None if it is valid."""
        rules, idle = self.rules, self._idle
        clocks = [r.clock_ratio for r in readings if r.clock_ratio is not None]
        self._best_clock = max([self._best_clock, *clocks])
        if len({r.power_source for r in (idle, *readings)} - {None}) > 1:
            return "the power source changed"
        if self._is_sustained([self._is_throttled(reading) for reading in readings]):
            return f"the CPU's clock fell to {min(clocks):.0%} of its maximum"
        extra_loads = [_outside_load(reading) - _outside_load(idle) for reading in readings]
        if self._is_sustained([load > rules.foreign_load_share for load in extra_loads]):
            return (
                f"other programs took {max(extra_loads):.0%} more of the CPU than when it was idle"
            )
        if rules.require_telemetry and not clocks:
            return "the CPU's clock could not be read, and INFERENCEOS_REQUIRE_TELEMETRY is set"
        return None

    def _is_throttled(self, reading: Reading) -> bool:
        clock, rules = reading.clock_ratio, self.rules
        if clock is None or clock >= rules.low_clock_ratio:
            return False
        return reading.power_source == "battery" or clock <= self._best_clock * (
            1 - rules.clock_drop
        )

    def _is_sustained(self, flags: Sequence[bool]) -> bool:
        runs = (len(list(run)) for flag, run in groupby(flags) if flag)
        return max(runs, default=0) >= self.rules.spoiling_samples


def _outside_load(reading: Reading) -> float:
    return (reading.foreign_load or 0) + (reading.steal or 0)


def is_impossible(reply: Reply, model: Model, loaded: Loaded) -> bool:
    """Return whether a reply's speed or draft counters are physically impossible.

    Every forward pass reads the weights once, however many drafted tokens it accepts.
    """
    passes = reply.tokens - reply.accepted - 1
    on_device = loaded.device_bytes or not loaded.buffers
    min_seconds = passes * model.bytes_per_token / (_DEVICE_CEILING if on_device else _HOST_CEILING)
    # Use the total time, since the engine's parser may hold text back and make decode look instant.
    return reply.seconds < min_seconds or reply.accepted > min(reply.drafted, reply.tokens)
