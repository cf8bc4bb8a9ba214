"""Runs engines in a Job Object, so that they die with us, and with power throttling off."""

import ctypes
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import wintypes

import psutil

assert sys.platform == "win32"

from inferenceos.machine.windows.api import checked, closing, kernel32  # noqa: E402

_CREATE_SUSPENDED = 0x4
_EXTENDED_LIMIT_INFORMATION, _KILL_ON_JOB_CLOSE = 9, 0x2000
_SET_QUOTA_AND_INFORMATION_AND_TERMINATE, _QUERY_LIMITED = 0x0301, 0x1000
_POWER_THROTTLING, _EXECUTION_SPEED = 4, 1


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows, of which we set one field."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("other_limits", ctypes.c_uint64 * 15),
    )


class _Throttling(ctypes.Structure):
    _fields_ = (
        ("version", wintypes.ULONG),
        ("control_mask", wintypes.ULONG),
        ("state_mask", wintypes.ULONG),
    )


@contextmanager
def contained(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with closing(kernel32.CreateJobObjectW(None, None)) as job:
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        checked(
            kernel32.SetInformationJobObject(
                job, _EXTENDED_LIMIT_INFORMATION, *_pointer_and_size(limits)
            )
        )
        # Start it suspended, so that it cannot start a child before it is in the job. It gets its
        # own process group, so that Ctrl+C reaches only us.
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        try:
            access = _SET_QUOTA_AND_INFORMATION_AND_TERMINATE
            with closing(kernel32.OpenProcess(access, 0, process.pid)) as handle:
                checked(kernel32.AssignProcessToJobObject(job, handle))
                with suppress(AttributeError):  # Some Windows versions lack this call.
                    unthrottled = _Throttling(1, _EXECUTION_SPEED, 0)
                    kernel32.SetProcessInformation(
                        handle, _POWER_THROTTLING, *_pointer_and_size(unthrottled)
                    )
            psutil.Process(process.pid).resume()
        except BaseException:
            process.kill()
            raise
        yield process


def in_efficiency_mode(pid: int) -> bool | None:
    state = _Throttling(1)
    with (
        suppress(OSError, AttributeError),
        closing(kernel32.OpenProcess(_QUERY_LIMITED, 0, pid)) as handle,
    ):
        checked(
            kernel32.GetProcessInformation(handle, _POWER_THROTTLING, *_pointer_and_size(state))
        )
        return bool(state.control_mask & state.state_mask & _EXECUTION_SPEED)
    return None


def _pointer_and_size(structure: ctypes.Structure) -> tuple[object, int]:
    return ctypes.byref(structure), ctypes.sizeof(structure)
