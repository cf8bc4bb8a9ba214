"""Reads a workload file's records one at a time: JSON, a table or plain text."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO

from inferenceos.errors import BadInput
from inferenceos.measure.workloads.formats import foreign_format
from inferenceos.measure.workloads.json_stream import InvalidJson, JsonStream, is_unfinished
from inferenceos.measure.workloads.messages import field_name, is_message
from inferenceos.measure.workloads.shapes import has_prompt, prompt_field
from inferenceos.measure.workloads.tables import looks_like_table, table_records

Records = Iterator[tuple[str, Any]]
"""Pairs of a location in the file, such as "line 3", and the record that is there."""

_ACCEPTED_FORMATS = "A workload is JSON Lines, JSON, CSV, TSV or plain text, saved as UTF-8."
_HEAD_SIZE = 1 << 16
_JSON_OPENING = re.compile(r"""\s*(\{\s*["']|\[\s*[\[{"]|\{\n\{)""")
_RECORDED_OPENING = '{"messages":'
_SEPARATOR = re.compile(r"---+\s*")
_LIST_NAMES = (
    "data", "requests", "prompts", "questions", "examples", "items", "records", "rows", "samples",
)  # fmt: skip


def read_records(path: Path) -> Records:
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as raw:
            foreign = foreign_format(raw.read(_HEAD_SIZE), suffix)
        if not foreign:
            with path.open(encoding="utf-8-sig") as file:
                yield from _records(file, suffix)
            return
    except (BadInput, InvalidJson) as error:
        raise BadInput(f"{path}, {str(error).removesuffix('.')}.") from None
    except UnicodeDecodeError:
        foreign = "text in an older encoding, not UTF-8"
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    raise BadInput(f"{path} looks like {foreign}. {_ACCEPTED_FORMATS}")


def _records(file: TextIO, suffix: str) -> Records:
    head = file.read(_HEAD_SIZE)
    file.seek(0)
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_OPENING.match(head):
        return _json_records(file)
    if (suffix in (".csv", ".tsv") and head.strip()) or looks_like_table(head):
        return table_records(file, head)
    return _text_records(file)


def _text_records(file: TextIO) -> Records:
    separated = any(map(_SEPARATOR.fullmatch, file))
    file.seek(0)
    prompts: Iterator[str] = file
    if separated:
        runs = groupby(file, lambda line: bool(_SEPARATOR.fullmatch(line)))
        prompts = ("".join(lines) for is_separator, lines in runs if not is_separator)
    return (("text", prompt.strip()) for prompt in prompts)


def _json_records(file: TextIO) -> Records:
    lists = _wrapped_lists(JsonStream(file))
    file.seek(0)
    stream = JsonStream(file)
    if not lists:
        yield from _top_level_records(stream)
        return
    for key in stream.keys():  # noqa: SIM118 - it is not a dict
        if key in lists:
            yield from _list_records(stream)
        else:
            _discard(_items_of_next(stream))


def _wrapped_lists(stream: JsonStream) -> set[str]:
    """Find the keys that hold the requests, if the file is one object that wraps them."""
    lists, others = set[str](), set[str]()
    try:
        for key in stream.keys():  # noqa: SIM118 - it is not a dict
            name, items = field_name(key), _items_of_next(stream)
            first = next(items, None)
            holds_requests = name in _LIST_NAMES or has_prompt(first) or _is_conversation(first)
            if first is not None and holds_requests and name != "messages":
                lists.add(key)
            else:
                others.add(name)
            _discard(items)
    except InvalidJson:
        if lists:  # Otherwise the file may be a recording whose first line is cut.
            raise
    return set() if prompt_field(others) or stream.peek() else lists


def _items_of_next(stream: JsonStream) -> Iterator[Any]:
    """Yield the next value's items if it is a list. Skip any other value."""
    if stream.peek() == "[":
        yield from stream.items()
    else:
        stream.value()


def _discard(items: Iterator[Any]) -> None:
    for _ in items:
        pass


def _is_conversation(item: Any) -> bool:
    return isinstance(item, list) and any(map(is_message, item[:1]))


def _list_records(stream: JsonStream) -> Records:
    """A list of messages is one request, and any other list holds a request in each item."""
    line, items = stream.line, stream.items()
    for number, item in enumerate(items, 1):
        if number == 1 and is_message(item):
            yield f"line {line}", [item, *items]
        else:
            yield f"item {number}", item


def _top_level_records(stream: JsonStream) -> Records:
    """Read a sequence of JSON values, which covers both JSON and JSON Lines."""
    whole_lines, cut_lines, first_error = 0, 0, None
    while opening := stream.peek():
        if opening == "[":
            yield from _list_records(stream)
            continue
        try:
            yield f"line {stream.line}", stream.value()
            whole_lines += 1
        except InvalidJson as error:
            if not _skip_cut_line(stream):
                raise
            cut_lines, first_error = cut_lines + 1, first_error or error
    # A recording may have a few truncated lines. A file in which most are truncated is invalid.
    if first_error and cut_lines > whole_lines:
        raise first_error


def _skip_cut_line(stream: JsonStream) -> bool:
    """Skip the part of a line that `start --record` wrote before a kill or a full disk."""
    line = stream.peek_line()
    # Another service that records to the same file appends its line right after the cut.
    before_next = line[: max(0, line.find(_RECORDED_OPENING, 1))]
    for part in (line, before_next):
        if part and _opens_like_recording(part) and is_unfinished(part):
            stream.skip(len(part))
            return _opens_like_recording(stream.peek_line())
    return False


def _opens_like_recording(line: str) -> bool:
    return _RECORDED_OPENING.startswith(line[: len(_RECORDED_OPENING)])
