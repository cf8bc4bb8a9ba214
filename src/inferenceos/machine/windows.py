import ctypes
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import wintypes

import psutil

from inferenceos.machine.platform import Platform

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE
_kernel32.OpenProcess.restype = wintypes.HANDLE


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows, of which we set one field."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("other_limits", ctypes.c_uint64 * 15),
    )


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@contextmanager
def _closing(handle: int | None) -> Iterator[wintypes.HANDLE]:
    opened = wintypes.HANDLE(_checked(handle))
    try:
        yield opened
    finally:
        _kernel32.CloseHandle(opened)


class Windows(Platform):
    name = "windows"
    program_suffix = ".exe"
    vulkan_library = "vulkan-1.dll"
    hip_libraries = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll")
    conda_programs = "Library/bin"

    @contextmanager
    def contained(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> Iterator[subprocess.Popen[bytes]]:
        with _closing(_kernel32.CreateJobObjectW(None, None)) as job:
            limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
            _checked(
                _kernel32.SetInformationJobObject(
                    job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
                )
            )
            # Suspended, so that it can start no child before it is in the job.
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            try:
                with _closing(
                    _kernel32.OpenProcess(_SET_QUOTA_AND_TERMINATE, 0, process.pid)
                ) as it:
                    _checked(_kernel32.AssignProcessToJobObject(job, it))
            except BaseException:
                process.kill()
                raise
            psutil.Process(process.pid).resume()
            yield process

    def allowed_cpus(self, pid: int | None = None) -> list[int]:
        return psutil.Process(pid).cpu_affinity()

    def peak_memory_bytes(self, pid: int) -> int | None:
        return int(psutil.Process(pid).memory_info().peak_wset)

    def may_raise_priority(self) -> bool:
        return True
