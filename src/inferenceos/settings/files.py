"""Reads the user's settings file, which is trusted, and the current folder's .env, which is not."""

import io
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs
from dotenv.parser import parse_stream

from inferenceos.errors import BadInput
from inferenceos.units import MIB

PREFIX = "INFERENCEOS_"
DOT_ENV = Path(".env")

HARMLESS = frozenset(
    {"concurrency", "context", "duration", "effort", "goal", "gpu", "port", "skip", "time"}
)
"""The settings that a .env may set.

None of them names a program, host or file, deletes anything, gives consent or disables a check.
"""
BUILT_IN_WORKLOADS = frozenset({"agent", "chat", "edit", "long", "mixed"})

_MAX_BYTES = MIB
_MAX_IGNORED_TO_LIST = 20
_OUR_LINE = re.compile(rf"(?:export\s+)?'?{PREFIX}(\w{{1,40}})", re.IGNORECASE | re.ASCII)


class DotEnv(NamedTuple):
    values: dict[str, str]
    ignored: list[str]
    """The variables that the file has but is not allowed to set."""


class _Line(NamedTuple):
    number: int
    setting: str | None
    """The setting's name, or None if the line is for another program."""
    value: str | None
    """The value, or None if the line is not of the form NAME=value."""


def variable_for(setting: str) -> str:
    return PREFIX + setting.upper()


def settings_file() -> Path:
    return platformdirs.user_config_path("inferenceos", appauthor=False) / "settings.env"


def read_dot_env() -> DotEnv:
    """Read the harmless values. The file may be another project's, so bad lines are not errors."""
    try:
        # Some password managers make .env a pipe, and reading that would wait for them.
        usable = DOT_ENV.is_file() and DOT_ENV.stat().st_size <= _MAX_BYTES
        text = _read_text(DOT_ENV, errors="replace") if usable else ""
    except OSError:
        text = ""
    values, ignored = {}, {}
    for _, setting, value in _lines(text) if PREFIX in text.upper() else ():
        if not setting or value == "":
            continue
        if value and _is_harmless(setting, value):
            values[setting] = value
        elif value is None or value != os.environ.get(variable_for(setting)):
            ignored[variable_for(setting)] = True
    return DotEnv(values, list(ignored)[:_MAX_IGNORED_TO_LIST])


def _is_harmless(setting: str, value: str) -> bool:
    if setting == "workload":
        return value.lower() in BUILT_IN_WORKLOADS
    return setting in HARMLESS and "$" not in value


def read_settings_file(known: Collection[str]) -> dict[str, str]:
    # Unlike Path.exists, this raises no error if the home folder is another user's.
    if not os.path.exists(path := settings_file()):  # noqa: PTH110
        return {}
    try:
        text = _read_text(path, errors="strict")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    values = {}
    for line in _lines(text):
        if problem := _problem(line, known):
            raise BadInput(f"{path}, line {line.number}: {problem}")
        if line.setting and line.value:
            values[line.setting] = line.value
    return values


def _problem(line: _Line, known: Collection[str]) -> str | None:
    if not line.setting:
        return f"Each line must be {PREFIX}NAME=value, or a comment."
    variable = variable_for(line.setting)
    if line.setting not in known:
        return f"There is no setting named {variable}."
    if line.value is None:
        return f"The line must be {variable}=value, with any quotation marks closed."
    if "${" in line.value:
        return f"{variable} has a ${{...}}, which is not expanded. Write the value out."
    # A relative path would let whichever folder we run in supply the program or the file.
    if not all(path.is_absolute() or path.parts[:1] == ("~",) for path in _paths(line)):
        return f"{variable} must be a whole path, since this file applies in every folder."
    return None


def _paths(line: _Line) -> list[Path]:
    if line.value and line.setting in ("home", "api_key_file", "catalog"):
        return [Path(line.value)]
    engines = line.value.split(os.pathsep) if line.value and line.setting == "engine" else []
    return [Path(each) for each in engines if Path(each).name != each]


def _read_text(path: Path, errors: str) -> str:
    """Detect the encoding, since PowerShell writes UTF-16 and Notepad may add a byte-order mark."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors)


def _lines(text: str) -> Iterator[_Line]:
    """Parse the lines with dotenv's parser directly, because `dotenv_values` prints warnings."""
    for key, value, (source, number), malformed in parse_stream(io.StringIO(text, newline=None)):
        if key or malformed:
            # The parser counts the blank lines above a line as part of it.
            number += source.removesuffix(source.lstrip()).count("\n")
            ours = _OUR_LINE.fullmatch(key) if key else _OUR_LINE.match(source.lstrip())
            yield _Line(number, ours[1].lower() if ours else None, value)
