"""The interface that each operating system implements.

A reading that the system cannot give is None. An optional `pid` defaults to this process.
"""

import os
import platform
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Literal, NamedTuple

import psutil

from inferenceos.record import Record

PowerSource = Literal["mains", "battery"]


class Core(Record):
    cpus: tuple[int, ...]
    """The logical CPUs that share this physical core."""
    fast: bool = True


class Limits(Record):
    """The CPU and memory limits of a container or control group."""

    cpu_quota: float | None = None
    memory_bytes: int | None = None


class GpuReading(Record):
    free_bytes: int | None = None
    busy: float | None = None
    watts: float | None = None
    memory_busy: float | None = None
    """The share of the time that its memory was being read or written."""


class Adapter(Record):
    """A display adapter, as the operating system lists it."""

    name: str
    driver: str | None = None
    memory_bytes: int | None = None


class PageIns(NamedTuple):
    """A process's cumulative major page faults and bytes read from disk."""

    faults: int | None = None
    read_bytes: int | None = None


class EnergyCounter(NamedTuple):
    joules: float
    wraps_at: float = 0.0


class Platform(ABC):
    name: str
    program_suffix = ""
    vulkan_library: str | None = None
    hip_libraries: tuple[str, ...] = ()
    conda_programs = "bin"

    @abstractmethod
    def contained(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        """Start a program, with all its output on `stdout`.

        It and its descendants are killed when the block ends or this process dies, for any reason.
        """

    @abstractmethod
    def discard_typed_input(self) -> None: ...

    def write_private(self, path: Path, text: str) -> None:
        """Create a file that only its owner can read."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)

    def make_sparse(self, file: IO[bytes]) -> None:  # noqa: B027 - only Windows has to be asked
        """Make the file sparse, so that ranges which are never written cost no time or space."""

    def is_private(self, path: Path) -> bool:
        return not path.stat().st_mode & 0o077

    def cpu_name(self) -> str:
        return platform.processor() or platform.machine()

    def cpu_features(self) -> set[str]:
        """Return the CPU's instruction sets, as the CPUID instruction reports them."""
        from archspec.cpu.detect import detected_info

        return set(detected_info().features)

    def cores(self) -> list[Core]:
        logical = psutil.cpu_count() or 1
        per_core = logical // (psutil.cpu_count(logical=False) or logical)
        return [Core(cpus=tuple(range(cpu, cpu + per_core))) for cpu in range(0, logical, per_core)]

    def allowed_cpus(self, pid: int | None = None) -> list[int]:
        return list(range(psutil.cpu_count() or 1))

    def numa_nodes(self) -> int | None:
        return None

    def limits(self, pid: int | None = None) -> Limits:
        return Limits()

    def available_memory_bytes(self) -> int:
        return psutil.virtual_memory().available

    def throttled_seconds(self, pid: int | None = None) -> float | None:
        """Return the cumulative time for which a CPU quota has throttled the process."""
        return None

    def clock_ratio(self) -> float | None:
        """Return the fastest core's clock as a share of its maximum."""
        return None

    def power_source(self) -> PowerSource | None:
        battery = psutil.sensors_battery()
        if battery is None:
            return "mains"
        if battery.power_plugged is None:
            return None
        return "mains" if battery.power_plugged else "battery"

    def power_plan(self) -> str | None:
        return None

    def peak_memory_bytes(self, pid: int) -> int | None:
        """Return the process's peak resident memory, as the system recorded it."""
        return None

    def page_ins(self, pid: int) -> PageIns:
        return PageIns()

    def memory_stall_seconds(self) -> float | None:
        """Return the cumulative time for which at least one task was stalled on memory."""
        return None

    def in_efficiency_mode(self, pid: int) -> bool | None:
        return None

    def spilled_gpu_bytes(self, pid: int) -> int | None:
        """Return how much of the process's GPU memory the driver keeps in system RAM."""
        return None

    def gpu_readings(self) -> list[GpuReading]:
        """Return readings for the GPUs that NVML does not cover."""
        return []

    def display_adapters(self) -> list[Adapter]:
        """List the display adapters, whether or not an engine could use them."""
        return []

    def metal_budget_bytes(self) -> int | None:
        """Return how much of the unified memory an Apple GPU may use."""
        return None

    def counters(self) -> dict[str, float | None]:
        """Return the system's performance counters by name, if it has any."""
        return {}

    def energy_counters(self) -> list[EnergyCounter]:
        """Return one energy counter for each CPU package."""
        return []

    def huge_page_environment(self) -> dict[str, str]:
        """Return the variables that give a program huge pages, if it has to ask for them."""
        return {}

    def may_raise_priority(self) -> bool:
        return False
