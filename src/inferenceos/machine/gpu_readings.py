"""Live readings of GPUs, from NVML and from AMD's sysfs, and the energy that work takes."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from inferenceos import clock
from inferenceos.machine.gpus import nvml
from inferenceos.machine.host import host
from inferenceos.machine.platform import EnergyCounter, GpuReading


def read_gpus() -> list[GpuReading]:
    """In the same order each time."""
    library = nvml()
    nvidia = [
        GpuReading(
            free_bytes=_ask(lambda d: library.nvmlDeviceGetMemoryInfo(d).free, device),
            busy=_ask(lambda d: library.nvmlDeviceGetUtilizationRates(d).gpu / 100, device),
            watts=_ask(lambda d: library.nvmlDeviceGetPowerUsage(d) / 1000, device),
            memory_busy=_ask(
                lambda d: library.nvmlDeviceGetUtilizationRates(d).memory / 100, device
            ),
        )
        for device in _nvidia_devices()
    ]
    # Windows's counters would show an NVIDIA card a second time.
    return nvidia if nvidia and host.name == "windows" else nvidia + host.gpu_readings()


def gpu_bytes_by_process() -> Counter[int]:
    """By PID. Only NVIDIA's driver says."""
    held: Counter[int] = Counter()
    for device in _nvidia_devices():
        computing = _ask(nvml().nvmlDeviceGetComputeRunningProcesses, device) or []
        drawing = _ask(nvml().nvmlDeviceGetGraphicsRunningProcesses, device) or []
        held.update({each.pid: each.usedGpuMemory or 0 for each in (*computing, *drawing)})
    return held


def _nvidia_devices() -> list[Any]:
    library = nvml()
    count = library.nvmlDeviceGetCount() if library else 0
    return list(filter(None, (_ask(library.nvmlDeviceGetHandleByIndex, n) for n in range(count))))


def _ask(question: Callable[[Any], Any], about: Any) -> Any:
    with contextlib.suppress(nvml().NVMLError):
        return question(about)
    return None


def energy_counters() -> list[EnergyCounter]:
    """Each GPU and CPU package that has one that we may read."""
    spent = (_ask(nvml().nvmlDeviceGetTotalEnergyConsumption, each) for each in _nvidia_devices())
    gpus = [EnergyCounter(millijoules / 1000) for millijoules in spent if millijoules is not None]
    return gpus + host.energy_counters()


class PowerMeter:
    """The mean power over the stretches that it was told to watch."""

    def __init__(self) -> None:
        self._joules = self._seconds = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before, started = energy_counters(), clock.now()
        yield
        self._seconds += clock.now() - started
        for old, new in zip(before, energy_counters(), strict=False):
            self._joules += new.joules - old.joules + (new.joules < old.joules) * new.wraps_at

    @property
    def watts(self) -> float | None:
        return self._joules / self._seconds if self._joules > 0 else None
