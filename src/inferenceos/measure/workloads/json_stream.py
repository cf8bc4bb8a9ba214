"""Reads JSON one value at a time, so that a large file is never in memory whole.

The streaming libraries cannot continue after a truncated line, which a recording may have.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_CHUNK_CHARACTERS = 1 << 16
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
# This matches the start of a number, a literal or an escape that the end of the text cut off.
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]{0,12}")


class InvalidJson(Exception):
    """A JSON syntax error. The message gives the line and the cause, and never quotes the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}, is not valid JSON: {cause}")


def is_unfinished(text: str) -> bool:
    """Return whether the text is the start of a JSON value, and only the rest is missing."""
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        return _ran_out_of_text(error)
    return False


def _ran_out_of_text(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string")
        or bool(_UNFINISHED_TOKEN.fullmatch(error.doc, error.pos))
    )


class JsonStream:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self.skip(len(self._text) - self._at)
            if not self._read_more():
                return ""
        self.skip(found.start() - self._at)
        return found[0]

    def peek_line(self) -> str:
        """Skip white space, and return what is left of the line."""
        self.peek()
        while (end := self._text.find("\n", self._at)) < 0:
            if not self._read_more():
                return self._text[self._at :]
        return self._text[self._at : end]

    def skip(self, characters: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + characters)
        self._at += characters

    def value(self) -> Any:
        """Read the next value whole. After an error, the stream is still at its start."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if not (_ran_out_of_text(error) and self._read_more()):
                    raise InvalidJson(self.line, self._cause(error)) from None
            else:
                # A number at the end of a chunk may go on in the next one.
                if not (_UNFINISHED_TOKEN.fullmatch(self._text, end) and self._read_more()):
                    self.skip(end - self._at)
                    return value

    def items(self) -> Iterator[Any]:
        """Read the next value, which is a list, one item at a time."""
        return (self.value() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """Read the keys of the next value, which is an object. The caller reads each value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise InvalidJson(self.line, "Expecting property name enclosed in double quotes")
            key = self.value()
            self._expect(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self.skip(1)
                yield
        self._expect(closing, f"',' or '{closing}'")

    def _expect(self, mark: str, wanted: str = "") -> None:
        if self.peek() != mark:
            raise InvalidJson(self.line, f"Expecting {wanted or repr(mark)}")
        self.skip(1)

    def _read_more(self) -> bool:
        # The buffer doubles, so that a long value is parsed only a few times.
        more = self._file.read(max(_CHUNK_CHARACTERS, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _cause(self, error: Exception) -> str:
        if not isinstance(error, json.JSONDecodeError):
            return "It is nested too deeply, or has too long a number"
        line = self.line + self._text.count("\n", self._at, error.pos)
        cause = re.sub("( starting)? at$", "", error.msg)
        return cause if line == self.line else f"{cause} on line {line}"
