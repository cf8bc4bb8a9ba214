"""Files and folders that appear whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferenceos.errors import BadInput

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


def write_output(target: Path, text: str) -> None:
    """To a file that the user named. A slip must not cost them a model or a store."""
    if target.is_file():
        with target.open("rb") as file:
            if b"\0" in file.read(4096):
                raise BadInput(f"{target} is not a text file, so it is not replaced.")
    elif target.exists():  # A pipe or a device; a folder fails by its own name.
        target.write_bytes(text.encode())
        return
    write_text(target.resolve(), text)
