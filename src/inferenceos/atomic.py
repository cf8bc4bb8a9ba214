"""Writes files and folders atomically, so that a reader never sees a partial one."""

import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from inferenceos.errors import BadInput

TEMPORARY = re.compile(r"\.inferenceos-[0-9a-f]{16}\.tmp")
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a temporary path to fill, and move it to `target` only if the block succeeds."""
    from filelock import FileLock

    staging = target.parent / ".partial"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / ".lock"):
        # Under the lock, whatever is here was left by a process that was killed.
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging / target.name
            if target.is_dir():
                target.rename(staging / f"replaced-{os.getpid()}")
            (staging / target.name).replace(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def write_text(target: Path, text: str, replace: bool = True) -> None:
    """Write a file atomically. Unless `replace` is true, raise FileExistsError if it exists."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".inferenceos-{os.urandom(8).hex()}.tmp")
    old = target.stat() if replace and target.exists() else None
    try:
        # The old file may be private, so others must not be able to read its replacement.
        temporary.touch(0o600 if old else 0o666, exist_ok=False)
        with temporary.open("wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        if old:
            _copy_permissions(old, temporary)
        if not replace:
            target.touch(exist_ok=False)  # This checks and reserves the name in one step.
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # Only root may give a file to another owner.
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(PermissionError):  # Some file systems, such as FAT, have no modes.
        path.chmod(stat.S_IMODE(old.st_mode))


def check_output(target: Path, force: bool = False) -> None:
    """Raise the error that `write_output` would raise, before any long work is done."""
    if _is_stream(target):
        return
    if target.exists():
        if not _is_text_file(target):
            raise BadInput(
                f"{target} is not a text file, so it is never replaced. Name another file."
            )
        if not force:
            raise _already_exists(target)
    folder = next(each for each in Path(os.path.realpath(target)).parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise BadInput(f"{folder} is not a folder that you may write to. Name another place.")


def write_output(target: Path, text: str, force: bool = False) -> None:
    """Write a file that the user named.

    Even `force` replaces only a text file, so that a mistake cannot destroy a model or a store.
    """
    check_output(target, force)
    if _is_stream(target):
        target.write_bytes(text.encode(errors="surrogateescape"))
        return
    try:
        write_text(Path(os.path.realpath(target)), text, replace=force)
    except FileExistsError:
        raise _already_exists(target) from None


def write_under_free_name(target: Path, text: str) -> Path:
    """Write `name.html`, or else `name-2.html` and so on, and return the path."""
    path, number = target, 1
    target.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):
            if not path.exists():
                write_text(path, text, replace=False)
                return path
        number += 1
        path = target.with_stem(f"{target.stem}-{number}")


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _is_text_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not _NOT_TEXT.search(file.read(1 << 16))


def _already_exists(target: Path) -> BadInput:
    return BadInput(f"{target} exists. Name another file, or use --force to replace all of it.")
