"""Parses catalog JSON strictly, and encodes it for digests and for files."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from inferenceos.errors import BadInput
from inferenceos.units import MIB, size_text

M = TypeVar("M", bound=BaseModel)
MAX_BYTES = MIB
_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}


class _Repeated(dict[str, Any]):
    """A JSON object with a duplicate key. Parsing continues, so the error can give its path."""

    key: str


def digest_of_bytes(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return digest_of_bytes(text.translate(_ESCAPES).encode())


def file_form(record: BaseModel) -> str:
    value = record.model_dump(mode="json", exclude_none=True)
    return json.dumps(value, ensure_ascii=False, indent=2).translate(_ESCAPES) + "\n"


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    if not path.is_file():
        raise BadInput(f"There is no file at {path}.")
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise BadInput(f"{path} is over the limit of {size_text(limit)}.")
    return data


def strip_bom_and_crlf(data: bytes) -> bytes:
    """Strip the byte-order mark and CRLF line endings that an editor or git may have added."""
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def parse(data: bytes, source: object) -> Any:
    try:
        # The format's integers have no sign, and "-0" must not pass for 0.
        value = json.loads(
            data.decode("utf-8-sig"),
            object_pairs_hook=_object,
            parse_int=lambda text: float(text) if text == "-0" else int(text),
        )
        repeated = _find_repeat(value, ())
    except UnicodeDecodeError as error:
        raise BadInput(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not valid JSON: {error}.") from error
    if repeated:
        raise BadInput(f"{source}: {_place(value, repeated)}: the key appears twice.")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) == len(pairs):
        return members
    marked, seen = _Repeated(members), set[str]()
    for key, _ in pairs:
        if key in seen:
            marked.key = key
        seen.add(key)
    return marked


def _find_repeat(value: Any, at: tuple[str | int, ...]) -> tuple[str | int, ...] | None:
    if isinstance(value, _Repeated):
        return (*at, value.key)
    members: Iterable[tuple[str | int, Any]] = ()
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    inner = (
        _find_repeat(each, (*at, key)) for key, each in members if isinstance(each, dict | list)
    )
    return next(filter(None, inner), None)


def validate(kind: type[M], value: Any, source: object) -> M:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        where = _place(value, first["loc"])
        raise BadInput(": ".join(filter(None, (str(source), where, f"{reason}.")))) from error


def read(kind: type[M], path: Path, limit: int = MAX_BYTES) -> M:
    return validate(kind, parse(read_bytes(path, limit), path), path)


def _place(value: Any, steps: tuple[str | int, ...]) -> str:
    named = []
    if len(steps) > 1 and steps[0] == "profiles" and isinstance(number := steps[1], int):
        profile = value["profiles"][number]
        name = profile.get("id") if isinstance(profile, dict) else None
        named, steps = [f"profile {str(name or number + 1)[:130]}"], steps[2:]
    return ", ".join(filter(None, (*named, ".".join(map(str, steps))[:200])))
