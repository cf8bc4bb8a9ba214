import os
import re
import sys
from functools import lru_cache, partial
from pathlib import Path

from inferenceos.machine.cgroups import Cgroups, read_counters, read_text
from inferenceos.machine.platform import (
    Core,
    EnergyCounter,
    GpuReading,
    Limits,
    PageIns,
    PowerSource,
)
from inferenceos.units import KIB

assert sys.platform == "linux"

from inferenceos.machine.posix import Posix  # noqa: E402 - it needs the platform check above

# Arm's efficiency cores report about half the capacity of the fastest; its middle cores, more.
_FAST_CAPACITY_SHARE = 0.7
_MAJOR_FAULTS = 9  # Field 12 of proc_pid_stat(5), counted from field 3.


def _cpu_list(text: str) -> list[int]:
    """Expand a kernel CPU list such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)]


def _number(path: Path) -> int | None:
    return int(text) if (text := read_text(path)).isdigit() else None


class Linux(Posix):
    name = "linux"
    vulkan_library = "libvulkan.so.1"
    hip_libraries = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cpus = root / "sys/devices/system/cpu"
        self._cgroups = lru_cache(16)(partial(Cgroups, root))

    def cpu_name(self) -> str:
        name = re.search(r"^model name\s*: (.+)", read_text(self._root / "proc/cpuinfo"), re.M)
        return name[1] if name else super().cpu_name()

    def cpu_features(self) -> set[str]:
        info = read_text(self._root / "proc/cpuinfo")
        flags = re.search(r"^(?:flags|Features)\s*: (.+)", info, re.M)
        return set(flags[1].split()) if flags else set()

    def cores(self) -> list[Core]:
        siblings = self._cpus.glob("cpu[0-9]*/topology/thread_siblings_list")
        groups = sorted({tuple(_cpu_list(read_text(path))) for path in siblings} - {()})
        if not groups:
            return super().cores()
        efficiency = _cpu_list(read_text(self._root / "sys/devices/cpu_atom/cpus"))
        capacity = {g: int(read_text(self._cpus / f"cpu{g[0]}/cpu_capacity") or 1) for g in groups}
        enough = _FAST_CAPACITY_SHARE * max(capacity.values())
        return [Core(cpus=g, fast=g[0] not in efficiency and capacity[g] >= enough) for g in groups]

    def allowed_cpus(self, pid: int | None = None) -> list[int]:
        return sorted(os.sched_getaffinity(pid or 0))

    def numa_nodes(self) -> int | None:
        return len(_cpu_list(read_text(self._root / "sys/devices/system/node/online"))) or None

    def limits(self, pid: int | None = None) -> Limits:
        return self._cgroups(pid).limits()

    def available_memory_bytes(self) -> int:
        available, room = super().available_memory_bytes(), self._cgroups(None).memory_room_bytes()
        return available if room is None else min(available, room)

    def throttled_seconds(self, pid: int | None = None) -> float | None:
        return self._cgroups(pid).throttled_seconds()

    def clock_ratio(self) -> float | None:
        ratios = []
        for policy in self._cpus.glob("cpufreq/policy*"):
            now, top = (
                read_text(policy / "scaling_cur_freq"),
                read_text(policy / "cpuinfo_max_freq"),
            )
            if now.isdigit() and top.isdigit() and int(top):
                ratios.append(int(now) / int(top))
        return max(ratios, default=None)

    def power_source(self) -> PowerSource | None:
        for supply in self._root.glob("sys/class/power_supply/*"):
            # The battery of a mouse or a headset has the scope "Device".
            is_system_battery = (
                read_text(supply / "type") == "Battery" and read_text(supply / "scope") != "Device"
            )
            if is_system_battery and read_text(supply / "status") == "Discharging":
                return "battery"
        return "mains"

    def power_plan(self) -> str | None:
        return (
            read_text(self._root / "sys/firmware/acpi/platform_profile")
            or read_text(self._cpus / "cpu0/cpufreq/scaling_governor")
            or None
        )

    def peak_memory_bytes(self, pid: int) -> int | None:
        peak_kib = read_counters(self._root / f"proc/{pid}/status").get("VmHWM")
        return peak_kib and peak_kib * KIB

    def page_ins(self, pid: int) -> PageIns:
        # The fields follow the program's name, which may itself hold spaces and brackets.
        fields = read_text(self._root / f"proc/{pid}/stat").rpartition(")")[2].split()
        read = read_counters(self._root / f"proc/{pid}/io").get("read_bytes")
        return PageIns(int(fields[_MAJOR_FAULTS]) if fields else None, read)

    def memory_stall_seconds(self) -> float | None:
        total = re.search(r"some .*total=(\d+)", read_text(self._root / "proc/pressure/memory"))
        return int(total[1]) / 1e6 if total else None

    def gpu_readings(self) -> list[GpuReading]:
        readings = []
        for total in sorted(self._root.glob("sys/class/drm/card*/device/mem_info_vram_total")):
            size, used = _number(total), _number(total.with_name("mem_info_vram_used"))
            busy = _number(total.with_name("gpu_busy_percent"))
            microwatts = next(map(_number, total.parent.glob("hwmon/*/power1_[ai][vn]*")), None)
            readings.append(
                GpuReading(
                    free_bytes=None if size is None or used is None else size - used,
                    busy=None if busy is None else busy / 100,
                    watts=None if microwatts is None else microwatts / 1e6,
                )
            )
        return readings

    def energy_counters(self) -> list[EnergyCounter]:
        # Other zones are parts of a package, or contain it. Most kernels let only root read these.
        zones = sorted(self._root.glob("sys/class/powercap/intel-rapl:*"))
        return [
            EnergyCounter(spent / 1e6, (_number(zone / "max_energy_range_uj") or 0) / 1e6)
            for zone in zones
            if read_text(zone / "name").startswith("package")
            and (spent := _number(zone / "energy_uj")) is not None
        ]

    def huge_page_environment(self) -> dict[str, str]:
        mode = read_text(self._root / "sys/kernel/mm/transparent_hugepage/enabled")
        # glibc 2.35 and later then ask for huge pages; "always" gives them without asking.
        return {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if "[madvise]" in mode else {}
