"""Rules about the host's memory."""

import math

from inferenceos.diagnosis.evidence import Evidence
from inferenceos.diagnosis.rules._rule import Suspicion, rule
from inferenceos.units import MIB, size_text

# A warm engine reads nothing from the disk.
_FAULTS_PER_SECOND, _DISK_BYTES_PER_SECOND = 20, 10 * MIB
_STALLED, _LITTLE_FREE = 0.05, 0.03


def _memory_bytes(evidence: Evidence) -> int | None:
    return evidence.machine.usable_memory_bytes if evidence.machine else None


@rule("The weights are read from the disk again and again")
def paging(evidence: Evidence) -> Suspicion | None:
    faults, read = evidence.usage.faults_per_second or 0, evidence.usage.disk_bytes_per_second or 0
    if faults < _FAULTS_PER_SECOND and read < _DISK_BYTES_PER_SECOND:
        return None
    signals = [f"when warm, the engine took {faults:.0f} faults and {size_text(read)} a second"]
    if evidence.model:
        signals.append(
            f"the weights are {size_text(evidence.model.weight_bytes)}, of "
            f"{size_text(_memory_bytes(evidence))} of memory"
        )
    return Suspicion(
        tuple(signals),
        "Free some memory, or raise its limit. If the weights then fit, load them without mapping.",
        explains=math.inf,
        command=("external",),
    )


@rule("The machine is short of memory")
def memory_pressure(evidence: Evidence) -> Suspicion | None:
    stall, free = evidence.usage.memory_stall or 0, evidence.usage.available_memory_bytes
    tight = free is not None and free < _LITTLE_FREE * (_memory_bytes(evidence) or 0)
    if (stall < _STALLED and not tight) or paging(evidence):
        return None
    waited = [f"tasks waited for memory {stall:.0%} of the time"] if stall else []
    return Suspicion(
        (f"{size_text(free)} is available", *waited),
        "Close the programs that hold memory, or shrink the engine's prompt cache.",
        relief={"host_cache": 0},
        explains=1 / (1 - min(stall, 0.9)) if stall else 1.5,
        command=("external",),
    )


@rule("The weights are in memory twice")
def weights_resident_twice(evidence: Evidence) -> Suspicion | None:
    size, peak = (
        evidence.model.weight_bytes if evidence.model else 0,
        evidence.usage.peak_memory_bytes or 0,
    )
    weights = peak - evidence.loaded.size_of("cache") - evidence.loaded.size_of("compute")
    scarce = (evidence.usage.available_memory_bytes or math.inf) < size
    if not (evidence.loaded.repacked and evidence.loaded.mapped and scarce) or weights < 1.5 * size:
        return None
    return Suspicion(
        (f"{size_text(size)} of weights, mapped and repacked, peak at {size_text(peak)}",),
        "Load the weights without mapping them.",
        remedy={"load_mode": "none"},
    )


@rule("The engine's prompt cache can outgrow the free memory")
def growing_caches(evidence: Evidence) -> Suspicion | None:
    limit, free = (evidence.loaded.host_cache_mib or 0) * MIB, evidence.usage.available_memory_bytes
    if free is None or limit <= free:
        return None
    return Suspicion(
        (f"it may grow to {size_text(limit)}, and {size_text(free)} is available",),
        f"Limit it to {free // 2 // MIB} MiB with --cache-ram. It is harmless until it fills.",
        relief={"host_cache": free // 2 // MIB},
        command=None,
    )
