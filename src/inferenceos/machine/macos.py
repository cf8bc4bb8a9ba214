import subprocess
import sys

from inferenceos.machine.platform import Core

assert sys.platform == "darwin"

from inferenceos.machine.posix import Posix  # noqa: E402 - it exists only past that line


def _sysctl(name: str) -> str:
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


class MacOS(Posix):
    name = "darwin"

    def cpu_name(self) -> str:
        return _sysctl("machdep.cpu.brand_string") or super().cpu_name()

    def cores(self) -> list[Core]:
        cores = super().cores()
        fast = int(_sysctl("hw.perflevel0.physicalcpu") or len(cores))
        # Apple silicon numbers its efficiency cores first.
        return [Core(cpus=c.cpus, fast=i >= len(cores) - fast) for i, c in enumerate(cores)]
