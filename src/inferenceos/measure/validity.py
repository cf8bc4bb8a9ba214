"""Whether the machine held still enough for a timing to count."""

from collections.abc import Sequence
from itertools import groupby

from inferenceos.engines import Loaded, Reply
from inferenceos.errors import InferenceOSError
from inferenceos.machine.readings import Reading
from inferenceos.models import Model
from inferenceos.options import ValidityRules

# Bytes a second that no memory reaches: beyond the largest CPU caches, and the fastest GPUs.
_HOST_CEILING, _DEVICE_CEILING = 5e12, 50e12


class Spoiled(InferenceOSError):
    """A run was spoiled every time that it was tried."""


class NoiseCheck:
    """Judges each run against the idle machine, and against the best clock seen so far."""

    def __init__(self, rules: ValidityRules, idle: Reading) -> None:
        self.rules = rules
        self._idle = idle
        self._best_clock = 0.0

    def objection(self, readings: Sequence[Reading]) -> str | None:
        rules, idle = self.rules, self._idle
        clocks = [r.clock_ratio for r in readings if r.clock_ratio is not None]
        self._best_clock = max([self._best_clock, *clocks])
        if len({r.power_source for r in (idle, *readings)} - {None}) > 1:
            return "the power source changed"
        if self._lasting([self._held_back(reading) for reading in readings]):
            return f"the CPU's clock fell to {min(clocks):.0%} of its ceiling"
        bursts = [_outside_load(reading) - _outside_load(idle) for reading in readings]
        if self._lasting([burst > rules.foreign_load_share for burst in bursts]):
            return f"other programs took {max(bursts):.0%} more of the CPU than when it was idle"
        if rules.require_telemetry and not clocks:
            return "the CPU's clock could not be read, and INFERENCEOS_REQUIRE_TELEMETRY is set"
        return None

    def _held_back(self, reading: Reading) -> bool:
        clock, rules = reading.clock_ratio, self.rules
        if clock is None or clock >= rules.low_clock_ratio:
            return False
        return reading.power_source == "battery" or clock <= self._best_clock * (
            1 - rules.clock_drop
        )

    def _lasting(self, flags: Sequence[bool]) -> bool:
        runs = (len(list(run)) for flag, run in groupby(flags) if flag)
        return max(runs, default=0) >= self.rules.spoiling_samples


def _outside_load(reading: Reading) -> float:
    return (reading.foreign_load or 0) + (reading.steal or 0)


def is_impossible(reply: Reply, model: Model, loaded: Loaded) -> bool:
    """Every pass reads the weights once, however many drafted tokens it accepts."""
    passes = reply.tokens - reply.accepted - 1
    on_device = loaded.device_bytes or not loaded.buffers
    least = passes * model.bytes_per_token / (_DEVICE_CEILING if on_device else _HOST_CEILING)
    # The whole time, since a parser may hold text back and make the rest look instant.
    return reply.seconds < least or reply.accepted > min(reply.drafted, reply.tokens)
