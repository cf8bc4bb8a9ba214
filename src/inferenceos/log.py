"""The log file, which holds what the commands said."""

import contextlib
import logging
import sys
import traceback
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from inferenceos.settings import Settings
from inferenceos.units import MIB


class _Handler(RotatingFileHandler):
    failed = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
        except OSError:
            return self.handleError(record)
        return super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        notice = f"{self.baseFilename} cannot be written; logging here instead.\n" * (
            not self.failed
        )
        self.failed = True
        with contextlib.suppress(OSError):
            shown = getattr(record, "shown", False)
            sys.stderr.write(notice if shown else f"{notice}{self.format(record)}\n")


class _Formatter(logging.Formatter):
    def formatException(self, exc_info: Any) -> str:
        """An exception's message can quote a request or a key, so only its type and place stay."""
        kind, _, trace = exc_info
        frames = traceback.extract_tb(trace)
        places = (f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return " ".join([getattr(kind, "__name__", ""), *places])


def start_log(settings: Settings) -> None:
    path, size = settings.data_dir / "logs" / "inferenceos.log", int(settings.log_mib * MIB)
    handler = _Handler(path, "a", size, settings.log_backups, "utf-8", delay=True)
    # As Python would write it, so that no text from a file can forge a line or drive a terminal.
    handler.setFormatter(_Formatter("%(asctime)s %(process)d %(message)a"))
    logger = logging.getLogger("inferenceos")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
