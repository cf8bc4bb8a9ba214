"""Prints the GPUs that Vulkan and HIP can reach, given those libraries' names.

It runs in a separate process, because a loaded driver never frees its tens of megabytes, and a
broken driver can crash.
"""

import contextlib
import ctypes
import json
import struct
import sys

GpuFields = dict[str, object]


def _open_library(*names: str | None) -> ctypes.CDLL | None:
    for name in filter(None, names):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    return None


def _rocm(names: list[str]) -> list[GpuFields]:
    count, version, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    hip = _open_library(*names)
    if not hip or hip.hipGetDeviceCount(ctypes.byref(count)):
        return []
    hip.hipRuntimeGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 100_000, 100)
    gpus: list[GpuFields] = []
    for index in range(count.value):
        name = ctypes.create_string_buffer(256)
        hip.hipDeviceGetName(name, len(name), index)
        hip.hipDeviceTotalMem(ctypes.byref(memory), index)
        gpus.append(
            {
                "name": name.value.decode(errors="replace"),
                "runtime": "rocm",
                "memory_bytes": memory.value or None,
                "driver": f"HIP {major}.{minor}",
                "runtime_version": (major, minor),
            }
        )
    return gpus


# Layouts from vulkan_core.h: the start of VkPhysicalDeviceProperties, and the heaps that end
# VkPhysicalDeviceMemoryProperties.
_PROPERTIES = struct.Struct("=5I256s")
_HEAP_COUNT_OFFSET, _HEAPS_OFFSET, _HEAP = 260, 264, struct.Struct("=QI4x")
_INSTANCE_CREATE_INFO, _INTEGRATED, _ON_CPU, _DEVICE_LOCAL, _NVIDIA = 1, 1, 4, 1, 0x10DE


def _vulkan(name: str) -> list[GpuFields]:
    vulkan = _open_library(name)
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


def _vulkan_gpu(vulkan: ctypes.CDLL, device: ctypes.c_void_p) -> GpuFields:
    buffer = ctypes.create_string_buffer(1024)
    vulkan.vkGetPhysicalDeviceProperties(device, buffer)
    api, driver, vendor, _, kind, name = _PROPERTIES.unpack_from(buffer)
    vulkan.vkGetPhysicalDeviceMemoryProperties(device, buffer)
    (heap_count,) = struct.unpack_from("=I", buffer, _HEAP_COUNT_OFFSET)
    heaps = [_HEAP.unpack_from(buffer, _HEAPS_OFFSET + i * _HEAP.size) for i in range(heap_count)]
    minor = driver >> 14 & 0xFF if vendor == _NVIDIA else driver >> 12 & 0x3FF
    return {
        "name": name.split(b"\0")[0].decode(errors="replace"),
        "runtime": "vulkan",
        "memory_bytes": max((size for size, flags in heaps if flags & _DEVICE_LOCAL), default=None),
        "driver": f"{driver >> 22}.{minor}",
        "runtime_version": (api >> 22, api >> 12 & 0x3FF),
        "unified_memory": kind in (_INTEGRATED, _ON_CPU),
        "emulated": kind == _ON_CPU,
    }


if __name__ == "__main__":
    sys.stdout.write(f"\nGPUs: {json.dumps(_rocm(sys.argv[2:]) + _vulkan(sys.argv[1]))}\n")
