"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a path to fill, which becomes `target` only if the block succeeds."""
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
    with staged(target) as path:
        path.write_text(text, encoding="utf-8")
