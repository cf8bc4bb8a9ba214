"""Files and folders that appear whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TEMPORARY = re.compile(r"\.inferenceos-[0-9a-f]{16}\.tmp")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a path to fill, which becomes `target` only if the block succeeds."""
    from filelock import FileLock

    workshop = target.parent / ".partial"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / ".lock"):
        # Under the lock, whatever is here was left by a process that was killed.
        shutil.rmtree(workshop, ignore_errors=True)
        workshop.mkdir()
        try:
            yield workshop / target.name
            if target.is_dir():
                target.rename(workshop / f"replaced-{os.getpid()}")
            (workshop / target.name).replace(target)
        finally:
            shutil.rmtree(workshop, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".inferenceos-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
