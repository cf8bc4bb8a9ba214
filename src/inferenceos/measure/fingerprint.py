"""Hashes a chat piece by piece, so that two prompts can be compared without keeping their text."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from xxhash import xxh3_64_intdigest

from inferenceos.engines import Chat, Message

SYSTEM_ROLES = ("system", "developer")
_PIECE_CHARACTERS = 512
_NUMBER = re.compile(r"\d+")
_TEMPLATE_OPTIONS = ("chat_template_kwargs", "reasoning_effort")


class Piece(NamedTuple):
    digest: int
    characters: int
    message: int
    """The number of the message that it is part of, or -1 for the tools."""
    part: Literal["tools", "system", "conversation"]


class Fingerprint(NamedTuple):
    """A prompt as a sequence of hashed pieces, used to estimate the prefix that two prompts share.

    A wrong estimate is safe, since the engine compares the tokens before it reuses any.
    """

    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, chat: Chat) -> "Fingerprint":
        return cls(
            tuple(Piece(_hash(t), len(t), number, part) for t, number, part in texts_of(chat))
        )

    @property
    def characters(self) -> int:
        return sum(piece.characters for piece in self.pieces)

    @property
    def opening(self) -> "Fingerprint":
        """The tools and the system prompt, which a client repeats in every conversation."""
        return Fingerprint(tuple(takewhile(lambda each: each.part != "conversation", self.pieces)))

    def extends(self, earlier: "Fingerprint") -> bool:
        return self.pieces[: len(earlier.pieces)] == earlier.pieces

    def shared_with(self, other: "Fingerprint") -> "Fingerprint":
        pairs = takewhile(
            lambda pair: pair[0] == pair[1], zip(self.pieces, other.pieces, strict=False)
        )
        return Fingerprint(tuple(piece for piece, _ in pairs))

    def share_kept_by(self, later: "Fingerprint") -> float:
        """Return the fraction of this prompt with which the later one begins."""
        shared = self.shared_with(later).characters
        return shared and shared / self.characters


def texts_of(chat: Chat) -> Iterator[tuple[str, int, Any]]:
    """Yield the text of each piece, with its message's number and its part."""
    header = {name: chat.options.get(name) for name in ("tools", *_TEMPLATE_OPTIONS)}
    if any(header.values()):
        yield from ((text, -1, "tools") for text in _split(json.dumps(header, ensure_ascii=False)))
    part = "system"
    for number, message in enumerate(chat.messages):
        part = part if message.get("role") in SYSTEM_ROLES else "conversation"
        yield from ((text, number, part) for text in _split(_message_text(message)))


def system_digest_without_numbers(chat: Chat) -> int:
    """Hash the system prompt so that a changed time, date or counter makes no difference."""
    system = "".join(text for text, _, part in texts_of(chat) if part == "system")
    return _hash(_NUMBER.sub("0", system))


def _message_text(message: Message) -> str:
    """Leave out what no template shows, such as the cache markers that clients move each turn."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(str(p.get("text", p) if isinstance(p, dict) else p) for p in content)
    rest = [message.get(name) for name in ("reasoning_content", "tool_calls")]
    return f"{message.get('role')}: {content}{rest if any(rest) else ''}"


def _split(text: str) -> Iterator[str]:
    return (text[at : at + _PIECE_CHARACTERS] for at in range(0, len(text), _PIECE_CHARACTERS))


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace"))
