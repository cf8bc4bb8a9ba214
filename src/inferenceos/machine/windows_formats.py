"""Parses Windows structures and counter names. It calls no Windows API, so tests run anywhere."""

import re
import struct
from collections import defaultdict
from collections.abc import Mapping

from inferenceos.machine.platform import Core

# SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core: its size, efficiency class, mask and group.
_CORE = struct.Struct("=4xIxB22xQH")
_GPU_ENGINE = re.compile(r"pid_\d+_(luid_\w+?)_phys_\d+_eng_(\d+)")


def parse_cores(data: bytes) -> list[Core]:
    found, at = [], 0
    while at < len(data):
        size, efficiency_class, mask, group = _CORE.unpack_from(data, at)
        found.append((efficiency_class, [(group, bit) for bit in range(64) if mask >> bit & 1]))
        at += size
    # CPUs are numbered on from one group to the next, and a higher class is a faster core.
    number = {cpu: n for n, cpu in enumerate(sorted(cpu for _, cpus in found for cpu in cpus))}
    fastest = max(kind for kind, _ in found)
    return [Core(cpus=tuple(number[c] for c in cpus), fast=kind == fastest) for kind, cpus in found]


def gpu_loads(percent_by_instance: Mapping[str, float]) -> dict[str, float]:
    """Return each adapter's load as Task Manager shows it: that of its busiest GPU engine."""
    by_engine: dict[tuple[str, str], float] = defaultdict(float)
    for instance, percent in percent_by_instance.items():
        if name := _GPU_ENGINE.match(instance):
            by_engine[name[1], name[2]] += percent / 100
    rising = sorted(by_engine.items(), key=lambda item: item[1])
    return {adapter: min(1.0, load) for (adapter, _), load in rising}


def spilled_bytes(bytes_by_instance: Mapping[str, float], pid: int) -> int | None:
    own = [size for name, size in bytes_by_instance.items() if name.startswith(f"pid_{pid}_")]
    return round(sum(own)) if own else None
