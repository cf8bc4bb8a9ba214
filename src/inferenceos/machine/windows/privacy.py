"""Creates and checks files that only their owner may open, using an ACL that inherits nothing."""

import ctypes
import re
import sys
from ctypes import wintypes
from functools import cache
from pathlib import Path

assert sys.platform == "win32"

from inferenceos.machine.windows.api import advapi32, checked, closing, kernel32  # noqa: E402

_TOKEN_QUERY, _TOKEN_USER, _SDDL_REVISION, _ACCESS_LIST = 8, 1, 1, 4
_GENERIC_WRITE, _CREATE_NEW, _NORMAL = 0x40000000, 1, 0x80


class _Attributes(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("descriptor", ctypes.c_void_p),
        ("inherit", wintypes.BOOL),
    )


@cache
def _user_sid() -> str:
    token, size, name = wintypes.HANDLE(), wintypes.DWORD(), wintypes.LPWSTR()
    us, answer = wintypes.HANDLE(kernel32.GetCurrentProcess()), (ctypes.c_void_p * 64)()
    checked(advapi32.OpenProcessToken(us, _TOKEN_QUERY, ctypes.byref(token)))
    with closing(token.value):
        room = ctypes.sizeof(answer)
        checked(advapi32.GetTokenInformation(token, _TOKEN_USER, answer, room, ctypes.byref(size)))
    checked(advapi32.ConvertSidToStringSidW(ctypes.c_void_p(answer[0]), ctypes.byref(name)))
    return str(name.value)


def create(path: Path) -> None:
    descriptor = ctypes.c_void_p()
    checked(
        advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(
            f"O:{_user_sid()}D:P(A;;FA;;;{_user_sid()})",
            _SDDL_REVISION,
            ctypes.byref(descriptor),
            None,
        )
    )
    try:
        attributes = ctypes.byref(_Attributes(ctypes.sizeof(_Attributes), descriptor, False))
        new = (_GENERIC_WRITE, 0, attributes, _CREATE_NEW, _NORMAL, None)
        with closing(kernel32.CreateFileW(str(path), *new)):
            pass
    finally:
        kernel32.LocalFree(descriptor)


def is_private(path: Path) -> bool:
    descriptor, size, text = ctypes.create_string_buffer(4096), wintypes.DWORD(), wintypes.LPWSTR()
    checked(
        advapi32.GetFileSecurityW(str(path), _ACCESS_LIST, descriptor, 4096, ctypes.byref(size))
    )
    checked(
        advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW(
            descriptor, _SDDL_REVISION, _ACCESS_LIST, ctypes.byref(text), None
        )
    )
    allowed = set(re.findall(r"\(A;[^)]*;([^;)]+)\)", text.value or ""))
    # SY is the system itself, and LA is how the built-in administrator is written.
    return bool(allowed) and allowed <= {_user_sid(), "SY", *["LA"] * _user_sid().endswith("-500")}
