"""The log file, which records the messages that commands show."""

import contextlib
import logging
import sys
import traceback
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from inferenceos.units import MIB


class _Handler(RotatingFileHandler):
    """Writes to the log file, and falls back to stderr if the file cannot be written."""

    failed = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
        except OSError:
            return self.handleError(record)
        return super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        notice = ""
        if not self.failed:
            notice = f"{self.baseFilename} cannot be written; logging here instead.\n"
        self.failed = True
        with contextlib.suppress(OSError):
            shown = getattr(record, "shown", False)
            sys.stderr.write(notice if shown else f"{notice}{self.format(record)}\n")


class _Formatter(logging.Formatter):
    def formatException(self, exc_info: Any) -> str:
        """Log only the type and the stack, since the message can quote a request or a key."""
        kind, _, trace = exc_info
        frames = traceback.extract_tb(trace)
        places = (f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return " ".join([getattr(kind, "__name__", ""), *places])


def start_log(data_dir: Path, max_mib: float, backups: int) -> None:
    path, size = data_dir / "logs" / "inferenceos.log", int(max_mib * MIB)
    handler = _Handler(path, "a", size, backups, "utf-8", delay=True)
    # `%a` escapes control characters, so that a message cannot forge a log line or send escape
    # sequences to a terminal.
    handler.setFormatter(_Formatter("%(asctime)s %(process)d %(message)a"))
    logger = logging.getLogger("inferenceos")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
