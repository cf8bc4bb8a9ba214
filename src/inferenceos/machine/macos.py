import mmap
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property

import psutil

from inferenceos.machine.platform import Core, PageIns
from inferenceos.units import GIB, MIB

assert sys.platform != "win32"

from inferenceos.machine.posix import Posix  # noqa: E402 - it needs the platform check above

_FEATURES = {
    "arm.AdvSIMD": "asimd", "neon": "asimd", "arm.FEAT_DotProd": "asimddp", "arm.FEAT_I8MM": "i8mm",
    "avx1_0": "avx", "avx2_0": "avx2", "fma": "fma", "f16c": "f16c", "avx512f": "avx512f",
}  # fmt: skip
# From this size up, Metal may use three quarters of memory rather than two thirds.
_LARGE_MEMORY = 36 * GIB


def _output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


class MacOS(Posix):
    name = "darwin"

    def __init__(self, run: Callable[..., str] = _output_of) -> None:
        self._run = run

    @cached_property
    def _facts(self) -> dict[str, str]:
        output = self._run("/usr/sbin/sysctl", "hw", "machdep.cpu", "iogpu")
        return dict(re.findall(r"(?m)^(\S+): (.*)$", output))

    def cpu_name(self) -> str:
        return self._facts.get("machdep.cpu.brand_string") or super().cpu_name()

    def cpu_features(self) -> set[str]:
        return {v for k, v in _FEATURES.items() if self._facts.get(f"hw.optional.{k}") == "1"}

    def cores(self) -> list[Core]:
        if "hw.physicalcpu" not in self._facts:
            return super().cores()
        count = int(self._facts["hw.physicalcpu"])
        per_core = int(self._facts["hw.logicalcpu"]) // count
        slow = count - int(self._facts.get("hw.perflevel0.physicalcpu", count))
        # Apple silicon numbers its efficiency cores first.
        cpus = (tuple(range(n * per_core, (n + 1) * per_core)) for n in range(count))
        return [Core(cpus=own, fast=n >= slow) for n, own in enumerate(cpus)]

    def metal_budget_bytes(self) -> int | None:
        """Return the user's limit, or estimate Metal's default. Only the engine knows it
        exactly.
        """
        if self._facts.get("hw.optional.arm64") != "1":
            return None
        memory = int(self._facts["hw.memsize"])
        usual = memory * 3 // 4 if memory >= _LARGE_MEMORY else memory * 2 // 3
        return int(self._facts.get("iogpu.wired_limit_mb", 0)) * MIB or usual

    def power_plan(self) -> str | None:
        mode = re.search(r"(?m)^\s*(?:low)?powermode\s+(\d)", self._run("/usr/bin/pmset", "-g"))
        return (
            {"0": "automatic", "1": "low power", "2": "high power"}.get(mode[1]) if mode else None
        )

    def page_ins(self, pid: int) -> PageIns:
        pages = getattr(psutil.Process(pid).memory_info(), "pageins", None)
        return PageIns(pages, pages and pages * mmap.PAGESIZE)
