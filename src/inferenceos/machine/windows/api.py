"""Helpers for calling the Windows API, checking its results and closing its handles."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import wintypes

assert sys.platform == "win32"

kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
for _function in ("CreateJobObjectW", "OpenProcess", "CreateFileW", "GetCurrentProcess"):
    getattr(kernel32, _function).restype = wintypes.HANDLE
_INVALID = wintypes.HANDLE(-1).value


def checked(result: int | None) -> int:
    if not result or result == _INVALID:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@contextmanager
def closing(handle: int | None) -> Iterator[wintypes.HANDLE]:
    opened = wintypes.HANDLE(checked(handle))
    try:
        yield opened
    finally:
        kernel32.CloseHandle(opened)
