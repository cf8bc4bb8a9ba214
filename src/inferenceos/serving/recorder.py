"""Implements `start --record`, the only code that stores the text of requests."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.machine import host
from inferenceos.measure.workloads.file import MAX_FILE_BYTES, RECORDED, is_request

_LINE_STARTS = (b'{"messages":', b'{"input":', b'{"prompt":')


@contextlib.contextmanager
def recording(path: Path, dialogue: Dialogue) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that appends a request to a workload file.

    A failed write stops the recording, and serving continues.
    """
    path = path.expanduser()
    try:
        if not path.exists():
            with contextlib.suppress(FileExistsError):  # Another service has just made it.
                host.write_private(path, "")
        _check_is_a_private_recording(path)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise BadInput(f"Cannot record to {path}: {error.strerror}.") from error

    def record(fields: dict[str, Any]) -> None:
        if file.closed or not is_request(kept := {k: fields[k] for k in RECORDED if k in fields}):
            return
        with contextlib.suppress(OSError):
            if _append_line(file, json.dumps(kept)):
                return
        with contextlib.suppress(OSError):
            file.close()
        dialogue.say(
            f"Recording has stopped: {path} reached the workload size limit, or the disk is full."
        )

    with file:
        dialogue.say(f"Recording the text of chat requests in {path}.")
        yield record


def _append_line(file: BinaryIO, text: str) -> bool:
    """Append in one write and never truncate, because other services may share the file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - 1))
    after_a_cut_line = file.read(1) not in (b"", b"\n")
    line = b"\n" * after_a_cut_line + f"{text}\n".encode()
    return size + len(line) <= MAX_FILE_BYTES and file.write(line) == len(line)


def _check_is_a_private_recording(path: Path) -> None:
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(f"{path} is not a file with room for more requests. Name a new one.")
    if not _begins_with_a_request(path):
        raise BadInput(f"{path} does not hold a request on each line, so nothing is added to it.")
    if not host.is_private(path):
        raise BadInput(f"Other users can read {path}. Make it private, or name a new file.")


def _begins_with_a_request(path: Path) -> bool:
    """Check the first line, skipping blank lines and those cut short by a kill or full disk."""
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):
                if not any(start.startswith(line.strip()[: len(start)]) for start in _LINE_STARTS):
                    return False
            else:
                return isinstance(entry, dict) and is_request(entry)
    return True
