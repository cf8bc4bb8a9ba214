"""Facts about this machine that do not change from minute to minute."""

import math
import platform

import psutil

from inferenceos.machine.gpus import Gpu, find_gpus
from inferenceos.machine.host import host
from inferenceos.machine.platform import Adapter, Core, Limits, PowerSource
from inferenceos.record import Record
from inferenceos.units import GIB

# The instruction sets that the engine's kernels use, from the system's name to the engine's.
_KERNEL_FEATURES = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
    "sve": "SVE",
}


class Machine(Record):
    system: str
    architecture: str
    cpu: str
    cpu_features: tuple[str, ...]
    cores: tuple[Core, ...]
    allowed_cpus: tuple[int, ...]
    numa_nodes: int | None
    limits: Limits
    memory_bytes: int
    gpus: tuple[Gpu, ...]
    power_source: PowerSource | None
    power_plan: str | None
    adapters: tuple[Adapter, ...] = ()

    @property
    def allowed_cores(self) -> list[Core]:
        return [core for core in self.cores if set(core.cpus) & set(self.allowed_cpus)]

    @property
    def fast_cores(self) -> list[Core]:
        return [core for core in self.allowed_cores if core.fast] or self.allowed_cores

    @property
    def usable_threads(self) -> int:
        """The number of CPUs that we may use.

        A CPU quota is rounded down, because one throttled thread stalls all the others.
        """
        return max(1, math.floor(min(len(self.allowed_cpus), self.limits.cpu_quota or math.inf)))

    @property
    def working_threads(self) -> int:
        return min(len(self.fast_cores), self.usable_threads)

    @property
    def usable_memory_bytes(self) -> int:
        return min(self.limits.memory_bytes or self.memory_bytes, self.memory_bytes)

    @property
    def unified_memory(self) -> bool:
        """Whether all the GPUs share the host's memory."""
        return {gpu.unified_memory for gpu in self.gpus if not gpu.emulated} == {True}

    def traits(self) -> dict[str, str]:
        """Describe the hardware that affects speed, so that users can be told what has changed."""
        return {
            "processor": f"{self.cpu} with {self.usable_threads} usable threads",
            "memory": f"{self.usable_memory_bytes / GIB:.0f} GiB",
            "GPU": ", ".join(sorted({gpu.name for gpu in self.gpus})) or "none",
            "GPU driver": ", ".join(sorted({g.driver for g in self.gpus if g.driver})) or "none",
            "power plan": self.power_plan or "unknown",
        }


def describe_machine(pid: int | None = None) -> Machine:
    """Describe the machine with the CPU and memory limits of process `pid`, or of this process."""
    features = host.cpu_features()
    return Machine(
        system=host.name,
        architecture="arm64" if platform.machine().lower() in ("arm64", "aarch64") else "x64",
        cpu=host.cpu_name(),
        cpu_features=tuple(name for flag, name in _KERNEL_FEATURES.items() if flag in features),
        cores=tuple(host.cores()),
        allowed_cpus=tuple(host.allowed_cpus(pid)),
        numa_nodes=host.numa_nodes(),
        limits=host.limits(pid),
        memory_bytes=psutil.virtual_memory().total,
        gpus=tuple(find_gpus()),
        power_source=host.power_source(),
        power_plan=host.power_plan(),
        adapters=tuple(host.display_adapters()),
    )


def assumed_power_source() -> PowerSource:
    """Return the power source under which setups are saved. An unknown one counts as mains."""
    return host.power_source() or "mains"
