"""Reads GPU load and memory from NVML and the platform, and measures power use."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from inferenceos import clock
from inferenceos.machine.gpus import nvml
from inferenceos.machine.host import host
from inferenceos.machine.platform import EnergyCounter, GpuReading


def read_gpus() -> list[GpuReading]:
    """Return a reading for each GPU, in the same order each time."""
    library = nvml()
    nvidia = [
        GpuReading(
            free_bytes=_try_nvml(lambda d: library.nvmlDeviceGetMemoryInfo(d).free, device),
            busy=_try_nvml(lambda d: library.nvmlDeviceGetUtilizationRates(d).gpu / 100, device),
            watts=_try_nvml(lambda d: library.nvmlDeviceGetPowerUsage(d) / 1000, device),
            memory_busy=_try_nvml(
                lambda d: library.nvmlDeviceGetUtilizationRates(d).memory / 100, device
            ),
        )
        for device in _nvidia_devices()
    ]
    # Windows's counters would show an NVIDIA card a second time.
    return nvidia if nvidia and host.name == "windows" else nvidia + host.gpu_readings()


def gpu_bytes_by_process() -> Counter[int]:
    """Return the GPU memory in use, by PID. Only NVIDIA's driver reports this."""
    held: Counter[int] = Counter()
    for device in _nvidia_devices():
        computing = _try_nvml(nvml().nvmlDeviceGetComputeRunningProcesses, device) or []
        drawing = _try_nvml(nvml().nvmlDeviceGetGraphicsRunningProcesses, device) or []
        held.update({each.pid: each.usedGpuMemory or 0 for each in (*computing, *drawing)})
    return held


def _nvidia_devices() -> list[Any]:
    library = nvml()
    count = library.nvmlDeviceGetCount() if library else 0
    return list(
        filter(None, (_try_nvml(library.nvmlDeviceGetHandleByIndex, n) for n in range(count)))
    )


def _try_nvml(query: Callable[[Any], Any], argument: Any) -> Any:
    """Call an NVML function, and return None if it fails."""
    with contextlib.suppress(nvml().NVMLError):
        return query(argument)
    return None


def energy_counters() -> list[EnergyCounter]:
    """Return the readable energy counters of the GPUs and CPU packages."""
    spent = (
        _try_nvml(nvml().nvmlDeviceGetTotalEnergyConsumption, each) for each in _nvidia_devices()
    )
    gpus = [EnergyCounter(millijoules / 1000) for millijoules in spent if millijoules is not None]
    return gpus + host.energy_counters()


class PowerMeter:
    """Measures the mean power over all of its `watching` blocks."""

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
