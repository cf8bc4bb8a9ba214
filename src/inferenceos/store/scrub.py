"""Removes the engines' error messages that release 0.2.0 kept, since they can quote a prompt."""

import re

_OPENINGS = (
    r"(exited with status -?\d+|The server refused|gave up on a request|was cut or malformed): "
)
_REMOVED = r"\1."
_REST_OF_JSON_STRING = re.compile(_OPENINGS + r'(?:[^"\\]|\\.)*')
_LOG_ENTRY = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ \d+ ")


def scrubbed_json(text: str) -> str:
    return _REST_OF_JSON_STRING.sub(_REMOVED, text)


def scrubbed_log(text: str) -> str:
    """Scrub a log, and drop the lines with no timestamp: a traceback can quote a key."""
    entries = (line for line in text.split("\n") if _LOG_ENTRY.match(line))
    return "".join(re.sub(f"{_OPENINGS}.*", _REMOVED, line) + "\n" for line in entries)
