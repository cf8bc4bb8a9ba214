"""An approximate tokenizer, for engines whose API takes only text."""

import re
from collections.abc import Iterator, Sequence

from inferenceos.errors import EngineFailure
from inferenceos.models.header import read_strings
from inferenceos.models.model import Model

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 upwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_HIDDEN)}
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Text is split at special tokens such as <|im_end|>, so that no match overlaps one.
_MARKER = re.compile(r"(<[^<>\s]+>)")
_LONGEST_MATCH = 40


class Vocabulary:
    def __init__(self, model: Model) -> None:
        if model.vocabulary is None:
            raise EngineFailure(f"{model.path} has no vocabulary.")
        tokenizer = {key.removeprefix("tokenizer.ggml."): v for key, v in model.metadata.items()}
        byte_level = tokenizer.get("model") == "gpt2"
        self._pieces = [_bytes(t, byte_level) for t in read_strings(model.path, model.vocabulary)]
        self.ids = {piece: number for number, piece in enumerate(self._pieces)}
        bos_by_default = tokenizer.get("model") == "llama" or tokenizer.get("pre") == "llama-bpe"
        self.bos_token: int | None = (
            tokenizer.get("bos_token_id")
            if tokenizer.get("add_bos_token", bos_by_default)
            else None
        )
        """The token that the engine puts before every prompt, if any."""

    def tokenize(self, text: str) -> list[int]:
        """Tokenize by longest match. The result may differ from the model's own tokenization."""
        return [token for part in _MARKER.split(text) for token in self._longest(part.encode())]

    def _longest(self, data: bytes) -> Iterator[int]:
        at = 0
        while at < len(data):
            ends = range(min(len(data), at + _LONGEST_MATCH), at, -1)
            if end := next((end for end in ends if data[at:end] in self.ids), None):
                yield self.ids[data[at:end]]
            at = end or at + 1

    def detokenize(self, tokens: Sequence[int]) -> str:
        return b"".join(self._pieces[token] for token in tokens).decode(errors="replace")


def _bytes(token: str, byte_level: bool) -> bytes:
    if byte_level:
        plain = all(character in _BYTE_OF for character in token)
        return bytes(map(_BYTE_OF.__getitem__, token)) if plain else token.encode()
    one = _ONE_BYTE.fullmatch(token)
    return bytes.fromhex(one[1]) if one else token.replace("\u2581", " ").encode()
