"""Finds GPUs with no engine, so that the right engine can be installed."""

import contextlib
import ctypes
import platform
import struct
from functools import cache
from typing import Any, Literal

from pydantic import Field

from inferenceos.machine.host import host
from inferenceos.record import Record

Runtime = Literal["cuda", "rocm", "vulkan", "metal"]


class Gpu(Record):
    name: str
    runtime: Runtime
    memory_bytes: int | None = None
    driver: str | None = None
    runtime_version: tuple[int, int] | None = None
    unified_memory: bool = False
    bytes_per_second: float | None = None
    """Its memory's bandwidth on paper."""
    emulated: bool = False
    """Software that poses as a GPU."""
    uuid: str | None = Field(None, exclude=True, repr=False)


def find_gpus() -> list[Gpu]:
    """One entry for each runtime that can reach each device."""
    gpus = nvidia_gpus() + _rocm() + _vulkan()
    if host.name == "darwin" and platform.machine() == "arm64":
        gpus.append(Gpu(name=host.cpu_name(), runtime="metal", unified_memory=True))
    return gpus


@cache
def nvml() -> Any:
    """NVIDIA's management library, or None with no driver."""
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
        # Two transfers a clock.
        return float(2e6 * megahertz * library.nvmlDeviceGetMemoryBusWidth(device) / 8) or None
    return None


def _open_library(*names: str | None) -> ctypes.CDLL | None:
    for name in filter(None, names):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    return None


def _rocm() -> list[Gpu]:
    count, version, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    hip = _open_library(*host.hip_libraries)
    if not hip or hip.hipGetDeviceCount(ctypes.byref(count)):
        return []
    hip.hipRuntimeGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 100_000, 100)
    gpus = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        hip.hipDeviceGetName(name, len(name), index)
        hip.hipDeviceTotalMem(ctypes.byref(memory), index)
        gpus.append(
            Gpu(
                name=name.value.decode(errors="replace"),
                runtime="rocm",
                memory_bytes=memory.value or None,
                driver=f"HIP {major}.{minor}",
                runtime_version=(major, minor),
            )
        )
    return gpus


# Layouts from vulkan_core.h: the start of VkPhysicalDeviceProperties, and the heaps that end
# VkPhysicalDeviceMemoryProperties.
_PROPERTIES = struct.Struct("=5I256s")
_HEAP_COUNT_OFFSET, _HEAPS_OFFSET, _HEAP = 260, 264, struct.Struct("=QI4x")
_INSTANCE_CREATE_INFO, _INTEGRATED, _ON_CPU, _DEVICE_LOCAL, _NVIDIA = 1, 1, 4, 1, 0x10DE


def _vulkan() -> list[Gpu]:
    vulkan = _open_library(host.vulkan_library)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(32)
    request = ctypes.create_string_buffer(struct.pack("=I", _INSTANCE_CREATE_INFO), 64)
    if not vulkan or vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    try:
        devices = (ctypes.c_void_p * count.value)()
        if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0:
            return []
        return [_vulkan_gpu(vulkan, ctypes.c_void_p(device)) for device in devices[: count.value]]
    finally:
        vulkan.vkDestroyInstance(instance, None)


def _vulkan_gpu(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> Gpu:
    buffer = ctypes.create_string_buffer(1024)
    vulkan.vkGetPhysicalDeviceProperties(device, buffer)
    api, driver, vendor, _, kind, name = _PROPERTIES.unpack_from(buffer)
    vulkan.vkGetPhysicalDeviceMemoryProperties(device, buffer)
    (heap_count,) = struct.unpack_from("=I", buffer, _HEAP_COUNT_OFFSET)
    heaps = [_HEAP.unpack_from(buffer, _HEAPS_OFFSET + i * _HEAP.size) for i in range(heap_count)]
    minor = driver >> 14 & 0xFF if vendor == _NVIDIA else driver >> 12 & 0x3FF
    return Gpu(
        name=name.split(b"\0")[0].decode(errors="replace"),
        runtime="vulkan",
        memory_bytes=max((size for size, flags in heaps if flags & _DEVICE_LOCAL), default=None),
        driver=f"{driver >> 22}.{minor}",
        runtime_version=(api >> 22, api >> 12 & 0x3FF),
        unified_memory=kind in (_INTEGRATED, _ON_CPU),
        emulated=kind == _ON_CPU,
    )
