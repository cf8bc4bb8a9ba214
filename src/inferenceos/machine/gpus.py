"""Finds GPUs without using an engine, so that the right engine can be installed."""

import contextlib
import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from inferenceos.machine.host import host
from inferenceos.record import Record

Runtime = Literal["cuda", "rocm", "vulkan", "metal"]
_PROBE_SECONDS = 30


class Gpu(Record):
    name: str
    runtime: Runtime
    memory_bytes: int | None = None
    driver: str | None = None
    runtime_version: tuple[int, int] | None = None
    unified_memory: bool = False
    bytes_per_second: float | None = None
    """The theoretical memory bandwidth."""
    emulated: bool = False
    """Whether it is a software device that runs on the CPU."""
    uuid: str | None = Field(None, exclude=True, repr=False)


def find_gpus() -> list[Gpu]:
    """List the GPUs. A device appears once for each runtime that can use it."""
    gpus = nvidia_gpus() + _vulkan_and_rocm_gpus()
    if budget := host.metal_budget_bytes():
        gpus.append(
            Gpu(name=host.cpu_name(), runtime="metal", memory_bytes=budget, unified_memory=True)
        )
    return gpus


@cache
def nvml() -> Any:
    """Return NVIDIA's management library, or None if there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def nvidia_gpus() -> list[Gpu]:
    if not (library := nvml()):
        return []
    gpus = []
    for index in range(library.nvmlDeviceGetCount()):
        with contextlib.suppress(library.NVMLError):
            device = library.nvmlDeviceGetHandleByIndex(index)
            cuda = library.nvmlSystemGetCudaDriverVersion()
            gpus.append(
                Gpu(
                    name=library.nvmlDeviceGetName(device),
                    runtime="cuda",
                    memory_bytes=library.nvmlDeviceGetMemoryInfo(device).total,
                    driver=library.nvmlSystemGetDriverVersion(),
                    runtime_version=(cuda // 1000, cuda % 1000 // 10),
                    bytes_per_second=_nvidia_bandwidth(library, device),
                    uuid=library.nvmlDeviceGetUUID(device),
                )
            )
    return gpus


def _nvidia_bandwidth(library: Any, device: Any) -> float | None:
    with contextlib.suppress(library.NVMLError):
        megahertz = library.nvmlDeviceGetMaxClockInfo(device, library.NVML_CLOCK_MEM)
        # The memory makes two transfers in each clock cycle.
        return float(2e6 * megahertz * library.nvmlDeviceGetMemoryBusWidth(device) / 8) or None
    return None


@cache
def _vulkan_and_rocm_gpus() -> list[Gpu]:
    if not host.vulkan_library:
        return []
    script = Path(__file__).with_name("gpu_probe.py")
    command = [sys.executable, "-I", "-S", str(script), host.vulkan_library, *host.hip_libraries]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet) as probe:
        with contextlib.suppress(subprocess.TimeoutExpired):
            # Stop reading at the answer, because a driver's helper process may keep the pipe open.
            lines = probe.stdout if probe.wait(_PROBE_SECONDS) == 0 and probe.stdout else ()
            for line in lines:
                if line.startswith(b"GPUs: "):
                    return [Gpu(**each) for each in json.loads(line[6:])]
        probe.kill()
    return []


def without_gpu_uuids(text: str) -> str:
    """A GPU's UUID identifies the machine, so it stays out of messages and reports."""
    return re.sub(r"GPU-[0-9a-f-]{8,}", "a GPU", text)
