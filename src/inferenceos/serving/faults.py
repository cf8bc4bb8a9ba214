"""Describes unexpected exceptions without their messages, which can quote a prompt or key."""

import logging
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def describe_fault(error: BaseException) -> str:
    """Name the exception's type, and the last line of our own code that it passed through."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if (path := Path(frame.f_code.co_filename)).is_relative_to(_PACKAGE):
            place = f" at {path.relative_to(_PACKAGE).as_posix()}:{line}"
    return f"{type(error).__name__}{place}"


def _remove_text(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    record.msg = f"A request failed with {describe_fault(error) if error else 'an error'}."
    record.args, record.exc_info, record.exc_text, record.stack_info = (), None, None, None
    return True


fault_log = logging.getLogger(__name__)
"""The logger for aiohttp and asyncio. It replaces each message with `describe_fault`'s."""
fault_log.addFilter(_remove_text)
