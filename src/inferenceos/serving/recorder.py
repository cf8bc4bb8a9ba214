"""`start --record`: the one place where a request's text is kept."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput
from inferenceos.machine import host
from inferenceos.measure.workload_file import MAX_FILE_BYTES, RECORDED, is_request


@contextlib.contextmanager
def recording(path: Path, dialogue: Dialogue) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Adds each request to a workload file. A failure ends the recording, not the serving."""
    path = path.expanduser()
    try:
        if not path.exists():
            host.write_private(path, "")
        start = _start_of_next_line(path)
        file = path.open("ab", buffering=0)
        file.write(start)
    except OSError as error:
        raise BadInput(f"Cannot record to {path}: {error.strerror}.") from error

    def record(fields: dict[str, Any]) -> None:
        if file.closed or not is_request(kept := {k: fields[k] for k in RECORDED if k in fields}):
            return
        line, end = f"{json.dumps(kept)}\n".encode(), file.tell()
        with contextlib.suppress(OSError):
            if end + len(line) <= MAX_FILE_BYTES and file.write(line) == len(line):
                return
        with contextlib.suppress(OSError), file:
            file.truncate(end)  # Half a line would spoil the whole file.
        dialogue.say(f"Recording has stopped: {path} is as large as a workload or the disk allows.")

    with file:
        dialogue.say(f"Recording the text of chat requests in {path}.")
        yield record


def _start_of_next_line(path: Path) -> bytes:
    """Raises unless the file is a private one with a request on each line, or none."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(f"{path} is not a file with room for more requests. Name a new one.")
    data = path.read_bytes()
    try:
        first = json.loads(data.lstrip().partition(b"\n")[0]) if data.strip() else None
    except (ValueError, RecursionError):
        first = {}
    if first is not None and not (isinstance(first, dict) and is_request(first)):
        raise BadInput(f"{path} does not hold a request on each line, so nothing is added to it.")
    if not host.is_private(path):
        raise BadInput(f"Other users can read {path}. Make it private, or name a new file.")
    return b"\n" * (data[-1:] not in (b"", b"\n"))
