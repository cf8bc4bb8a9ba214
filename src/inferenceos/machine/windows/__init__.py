import ctypes
import struct
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from ctypes import wintypes
from functools import cached_property
from pathlib import Path
from typing import IO

import psutil

from inferenceos.machine.platform import Adapter, Core, GpuReading, PageIns, Platform

assert sys.platform == "win32"

import msvcrt  # noqa: E402 - these need the platform check above
import winreg  # noqa: E402

from inferenceos.machine.windows import jobs, privacy  # noqa: E402
from inferenceos.machine.windows.api import kernel32  # noqa: E402
from inferenceos.machine.windows.counters import Counters  # noqa: E402
from inferenceos.machine.windows_formats import gpu_loads, parse_cores, spilled_bytes  # noqa: E402

_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_PLANS = {
    "381b4222-f694-41f0-9685-ff5bb260df2e": "balanced",
    "8c5e7fda-e8bf-4a96-9a85-a6e23a8c635c": "high performance",
    "a1841308-3541-4fab-bc81-f71556f20b4a": "power saver",
    "e9a42b02-d5df-448d-aa00-03f14749eb61": "ultimate performance",
}
_PROCESSOR_CORES, _PAGE_BYTES, _SET_SPARSE = 0, 4096, 0x900C4


class Windows(Platform):
    name = "windows"
    program_suffix = ".exe"
    vulkan_library = "vulkan-1.dll"
    hip_libraries = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll")
    conda_programs = "Library/bin"

    def __init__(self) -> None:
        self._faults: dict[int, tuple[float, float, int, PageIns]] = {}

    @cached_property
    def _counters(self) -> Counters:
        return Counters()

    def contained(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        return jobs.contained(command, environment)

    def discard_typed_input(self) -> None:
        kernel32.FlushConsoleInputBuffer(wintypes.HANDLE(msvcrt.get_osfhandle(sys.stdin.fileno())))

    def write_private(self, path: Path, text: str) -> None:
        privacy.create(path)
        with path.open("r+b") as file:
            file.write(text.encode())

    def make_sparse(self, file: IO[bytes]) -> None:
        handle, size = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno())), wintypes.DWORD()
        kernel32.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(size), None)

    def is_private(self, path: Path) -> bool:
        return privacy.is_private(path)

    def cpu_name(self) -> str:
        key = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        return str(_registry_value(key, "ProcessorNameString") or super().cpu_name()).strip()

    def cores(self) -> list[Core]:
        size = wintypes.DWORD()
        kernel32.GetLogicalProcessorInformationEx(_PROCESSOR_CORES, None, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        ok = kernel32.GetLogicalProcessorInformationEx(_PROCESSOR_CORES, data, ctypes.byref(size))
        return parse_cores(data.raw) if ok else super().cores()

    def allowed_cpus(self, pid: int | None = None) -> list[int]:
        # An affinity mask covers only one group of 64 CPUs, but a process may use every group.
        everything = super().allowed_cpus()
        return psutil.Process(pid).cpu_affinity() if len(everything) <= 64 else everything

    def numa_nodes(self) -> int | None:
        highest = wintypes.ULONG()
        return (
            highest.value + 1 if kernel32.GetNumaHighestNodeNumber(ctypes.byref(highest)) else None
        )

    def available_memory_bytes(self) -> int:
        """Cap free RAM at the remaining commit limit, beyond which allocations fail."""
        status = ctypes.create_string_buffer(struct.pack("=I", 64), 64)  # MEMORYSTATUSEX
        if not kernel32.GlobalMemoryStatusEx(status):
            return super().available_memory_bytes()
        _, physical, _, commit = struct.unpack_from("=4Q", status, 8)
        return int(min(physical, commit))

    def display_adapters(self) -> list[Adapter]:
        keys = (rf"{_DISPLAY_CLASS}\{number:04}" for number in range(32))
        return [
            Adapter(
                name=str(name),
                driver=str(_registry_value(key, "DriverVersion") or "") or None,
                memory_bytes=size if isinstance(size, int) else None,
            )
            for key in keys
            if (name := _registry_value(key, "DriverDesc"))
            for size in [_registry_value(key, "HardwareInformation.qwMemorySize")]
        ]

    def power_plan(self) -> str | None:
        plan = ctypes.c_void_p()
        if ctypes.WinDLL("powrprof").PowerGetActiveScheme(None, ctypes.byref(plan)) or not plan:
            return None
        name = str(uuid.UUID(bytes_le=ctypes.string_at(plan, 16)))
        kernel32.LocalFree(plan)
        return _PLANS.get(name, f"custom {name[:8]}")

    def counters(self) -> dict[str, float | None]:
        """Return each counter's highest value among its instances."""
        return {k: max(each.values(), default=None) for k, each in self._counters.latest().items()}

    def clock_ratio(self) -> float | None:
        """Compare with the nominal clock, and cap the ratio at 1, since boost exceeds it."""
        percent = max(self._counters.latest()["performance"].values(), default=0)
        return min(1.0, percent / 100) or None

    def gpu_readings(self) -> list[GpuReading]:
        latest = self._counters.latest()
        loads, used = gpu_loads(latest["gpu_engines"]), latest["gpu_dedicated"]
        if not loads:
            return []
        # The counters do not name their adapters, so memory is known only where there is one card.
        sizes = [each.memory_bytes for each in self.display_adapters() if each.memory_bytes]
        known = len(sizes) == 1 and used
        free = sizes[0] - round(max(used.values())) if known else None
        return [GpuReading(busy=max(loads.values()), free_bytes=free)]

    def spilled_gpu_bytes(self, pid: int) -> int | None:
        return spilled_bytes(self._counters.latest()["gpu_shared"], pid)

    def page_ins(self, pid: int) -> PageIns:
        """Estimate a process's hard faults, which Windows counts only for the whole system.

        The process is charged with the system's hard faults, up to its own total of page faults.
        """
        totals, own = self._counters.totals(), psutil.Process(pid).memory_info().num_page_faults
        if not {"page_reads", "pages_in"} <= totals.keys():
            return PageIns()
        now = (totals["page_reads"], totals["pages_in"], own)
        *before, so_far = self._faults.get(pid, (*now, PageIns(0, 0)))
        reads, pages, faults = (new - old for new, old in zip(now, before, strict=True))
        share = min(1.0, faults / reads) if reads else 0.0
        counted = PageIns(
            (so_far.faults or 0) + round(share * reads),
            (so_far.read_bytes or 0) + round(share * pages * _PAGE_BYTES),
        )
        self._faults[pid] = (*now, counted)
        return counted

    def peak_memory_bytes(self, pid: int) -> int | None:
        return int(psutil.Process(pid).memory_info().peak_wset)

    def in_efficiency_mode(self, pid: int) -> bool | None:
        return jobs.in_efficiency_mode(pid)

    def may_raise_priority(self) -> bool:
        return True


def _registry_value(key: str, name: str) -> object:
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
        return winreg.QueryValueEx(opened, name)[0]
    return None
