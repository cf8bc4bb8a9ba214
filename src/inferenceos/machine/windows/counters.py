"""Reads Windows performance counters by their English names, which work in every locale."""

import ctypes
import sys
import threading
import time
from ctypes import wintypes

assert sys.platform == "win32"

_PATHS = {
    "cpu": r"\Processor(_Total)\% Processor Time",
    "performance": r"\Processor Information(*)\% Processor Performance",
    "page_reads": r"\Memory\Page Reads/sec",
    "pages_in": r"\Memory\Pages Input/sec",
    "disk_reads": r"\PhysicalDisk(_Total)\Disk Read Bytes/sec",
    "gpu_engines": r"\GPU Engine(*)\Utilization Percentage",
    "gpu_dedicated": r"\GPU Adapter Memory(*)\Dedicated Usage",
    "gpu_shared": r"\GPU Process Memory(*)\Non Local Usage",
}
_UNCAPPED_INT64, _NEW_DATA = 0x8400, 1
_FRESH_SECONDS = 0.25


class _Value(ctypes.Structure):
    _fields_ = (("status", wintypes.DWORD), ("number", ctypes.c_int64))


class _Item(ctypes.Structure):
    _fields_ = (("name", wintypes.LPWSTR), ("value", _Value))


class Counters:
    def __init__(self) -> None:
        self._pdh, self._query, self._lock = (
            ctypes.WinDLL("pdh"),
            wintypes.HANDLE(),
            threading.Lock(),
        )
        self._handles: dict[str, wintypes.HANDLE] = {}
        self._latest: dict[str, dict[str, float]] = {name: {} for name in _PATHS}
        self._totals: dict[str, float] = {}
        if not self._pdh.PdhOpenQueryW(None, None, ctypes.byref(self._query)):
            for name, path in _PATHS.items():
                handle = wintypes.HANDLE()
                if not self._pdh.PdhAddEnglishCounterW(
                    self._query, path, None, ctypes.byref(handle)
                ):
                    self._handles[name] = handle
            self._pdh.PdhCollectQueryData(self._query)  # A rate needs two collections.
        self._collected = time.monotonic()
        # Wait, so that the first call to `latest` collects real values.
        time.sleep(1.1 * _FRESH_SECONDS)

    def latest(self) -> dict[str, dict[str, float]]:
        """Return the values by counter and instance. A missing counter has no instances."""
        with self._lock:
            if (seconds := time.monotonic() - self._collected) >= _FRESH_SECONDS:
                self._pdh.PdhCollectQueryData(self._query)
                self._collected += seconds
                self._latest = {**self._latest, **{k: self._read(k) for k in self._handles}}
                for name, values in self._latest.items():
                    if values:
                        self._totals[name] = self._totals.get(name, 0) + seconds * sum(
                            values.values()
                        )
            return self._latest

    def totals(self) -> dict[str, float]:
        """Return each counter's rate, integrated over time."""
        self.latest()
        return dict(self._totals)

    def _read(self, name: str) -> dict[str, float]:
        handle, size, count = self._handles[name], wintypes.DWORD(), wintypes.DWORD()
        if "*" not in _PATHS[name]:
            one = _Value()
            failed = self._pdh.PdhGetFormattedCounterValue(
                handle, _UNCAPPED_INT64, None, ctypes.byref(one)
            )
            return {} if failed or one.status > _NEW_DATA else {"": one.number}
        asked = (handle, _UNCAPPED_INT64, ctypes.byref(size), ctypes.byref(count))
        self._pdh.PdhGetFormattedCounterArrayW(*asked, None)
        data = ctypes.create_string_buffer(size.value)
        if not size.value or self._pdh.PdhGetFormattedCounterArrayW(*asked, data):
            return {}
        items = (_Item * count.value).from_buffer(data)
        return {each.name: each.value.number for each in items if each.value.status <= _NEW_DATA}
