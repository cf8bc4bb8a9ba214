"""What each operating system must provide. A reading that it cannot give is None."""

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
    """What a container or a control group allows us."""

    cpu_quota: float | None = None
    memory_bytes: int | None = None


class GpuReading(Record):
    free_bytes: int | None = None
    busy: float | None = None
    watts: float | None = None
    memory_busy: float | None = None
    """The share of the time that its memory was being read or written."""


class Adapter(Record):
    name: str
    driver: str | None = None
    memory_bytes: int | None = None


class PageIns(NamedTuple):
    """Counters of what a process has waited on the disk for."""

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
        """Starts a program, with all its output on `stdout`.

        It and its descendants die when the block ends or this process does, however that happens.
        """

    @abstractmethod
    def discard_typed_input(self) -> None: ...

    def write_private(self, path: Path, text: str) -> None:
        """Creates a file that only its owner can read."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)

    def allow_holes(self, file: IO[bytes]) -> None:  # noqa: B027 - most file systems always do
        """So that a stretch which is never written takes no time and no room."""

    def is_private(self, path: Path) -> bool:
        return not path.stat().st_mode & 0o077

    def cpu_name(self) -> str:
        return platform.processor() or platform.machine()

    def cpu_features(self) -> set[str]:
        """By the CPUID instruction."""
        from archspec.cpu.detect import detected_info

        return set(detected_info().features)

    def cores(self) -> list[Core]:
        logical = psutil.cpu_count() or 1
        each = logical // (psutil.cpu_count(logical=False) or logical)
        return [Core(cpus=tuple(range(cpu, cpu + each))) for cpu in range(0, logical, each)]

    def allowed_cpus(self, pid: int | None = None) -> list[int]:
        """Here and below, no `pid` means this process."""
        return list(range(psutil.cpu_count() or 1))

    def numa_nodes(self) -> int | None:
        return None

    def limits(self, pid: int | None = None) -> Limits:
        return Limits()

    def available_memory_bytes(self) -> int:
        return psutil.virtual_memory().available

    def throttled_seconds(self, pid: int | None = None) -> float | None:
        """A counter of the time that a CPU quota has held us back."""
        return None

    def clock_ratio(self) -> float | None:
        """The fastest core's clock as a share of its ceiling."""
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
        """The system's own record of a process's highest resident memory."""
        return None

    def page_ins(self, pid: int) -> PageIns:
        return PageIns()

    def memory_stall_seconds(self) -> float | None:
        """A counter of the time that some task has waited for memory."""
        return None

    def in_efficiency_mode(self, pid: int) -> bool | None:
        return None

    def spilled_gpu_bytes(self, pid: int) -> int | None:
        """A process's GPU memory that the driver keeps in system RAM."""
        return None

    def gpu_readings(self) -> list[GpuReading]:
        """Of the GPUs that NVIDIA's library does not cover."""
        return []

    def display_adapters(self) -> list[Adapter]:
        """As the system lists them, whether or not an engine could use them."""
        return []

    def metal_budget_bytes(self) -> int | None:
        """How much of the unified memory an Apple GPU may take."""
        return None

    def counters(self) -> dict[str, float | None]:
        """The system's own performance counters, where it has such things."""
        return {}

    def energy_counters(self) -> list[EnergyCounter]:
        """One for each CPU package."""
        return []

    def huge_page_environment(self) -> dict[str, str]:
        """Variables that give a program huge pages, where it would not have them anyway."""
        return {}

    def may_raise_priority(self) -> bool:
        return False
