"""Private files that last only as long as the process that owns them."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import psutil

from inferenceos.record import Record

_CLOCK_SLACK_SECONDS = 2  # A start time is worked out from the boot time, which can drift.


class ProcessId(Record):
    """Identifies a process by its PID and start time, because PIDs are reused."""

    pid: int
    started: int

    @classmethod
    def of(cls, process: psutil.Process) -> Self:
        return cls(pid=process.pid, started=round(process.create_time()))

    def is_gone(self) -> bool:
        """Whether the process has ended. This is False if it cannot be checked."""
        try:
            process = psutil.Process(self.pid)
            pid_reused = abs(process.create_time() - self.started) > _CLOCK_SLACK_SECONDS
            return pid_reused or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except (psutil.AccessDenied, OSError):
            return False


def owned_path(folder: Path, suffix: str) -> Path:
    """Return a new path whose name identifies this process, so that `sweep` can find orphans."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    owner = ProcessId.of(psutil.Process())
    return folder / f"{owner.pid}-{owner.started}-{secrets.token_hex(4)}{suffix}"


def owners(folder: Path) -> Iterator[tuple[Path, ProcessId]]:
    for path in folder.glob("[0-9]*-[0-9]*-*.*"):
        with contextlib.suppress(ValueError):
            pid, started = map(int, path.name.split("-")[:2])
            yield path, ProcessId(pid=pid, started=started)


def sweep(folder: Path) -> list[Path]:
    """Remove the files whose owners have ended, and return those that could not be removed."""
    return [path for path, owner in owners(folder) if owner.is_gone() and not remove(path)]


def remove(path: Path) -> bool:
    """Remove a file or a scratch folder, and return whether it is gone."""
    try:
        if path.suffix == ".scratch" and not path.is_symlink() and path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
