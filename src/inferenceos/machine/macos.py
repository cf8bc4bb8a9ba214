import subprocess

from inferenceos.machine.platform import Core
from inferenceos.machine.posix import Posix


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
