"""Reads one GGUF file's header. Vocabularies are skipped for speed, and decoded only on request."""

import hashlib
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from inferenceos.errors import BadInput
from inferenceos.units import MIB

MAX_KEYS = 10_000
MAX_TENSORS = 100_000
MAX_STRINGS = 4_000_000
MAX_TEXT_BYTES = 64 * MIB
MAX_LAYERS = 4096

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# Vocabularies are compared on these tokens only, because the engine lets a draft model's first few
# and last few tokens differ.
_COMPARED_TOKENS = range(5, 20_000)

# Type id: name, elements in a block, bytes in a block.
TENSOR_TYPES = {
    0: ("f32", 1, 4), 1: ("f16", 1, 2), 2: ("q4_0", 32, 18), 3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22), 7: ("q5_1", 32, 24), 8: ("q8_0", 32, 34), 10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110), 12: ("q4_k", 256, 144), 13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210), 16: ("iq2_xxs", 256, 66), 17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98), 19: ("iq1_s", 256, 50), 20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110), 22: ("iq2_s", 256, 82), 23: ("iq4_xs", 256, 136),
    24: ("i8", 1, 1), 25: ("i16", 1, 2), 26: ("i32", 1, 4), 27: ("i64", 1, 8), 28: ("f64", 1, 8),
    29: ("iq1_m", 256, 56), 30: ("bf16", 1, 2), 34: ("tq1_0", 256, 54), 35: ("tq2_0", 256, 66),
    39: ("mxfp4", 32, 17), 40: ("nvfp4", 64, 36), 41: ("q1_0", 128, 18),
}  # fmt: skip
_SAMPLE_TOKENS = 64


class Tensor(NamedTuple):
    name: str
    type: str
    elements: int
    size_bytes: int


class LongArray(NamedTuple):
    """Stands for a metadata array that was skipped. A list of strings has a digest and an
    offset.
    """

    length: int
    digest: str | None = None
    offset: int = 0


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[Tensor]
    size_bytes: int


class _Truncated(Exception):
    """The file ends too soon."""


class _Damaged(Exception):
    """The header holds an impossible value."""


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if problem := _not_gguf(file.read(512)):
                raise BadInput(f"{path} {problem}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Reader(data).header()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except (_Truncated, struct.error, OverflowError) as error:
        detail = error if isinstance(error, _Truncated) else "it ends inside its header"
        raise BadInput(f"{path} is incomplete: {detail}. Download it again.") from error
    except _Damaged as error:
        raise BadInput(f"{path} has a damaged header: {error}. Download it again.") from error


def read_strings(path: Path, array: LongArray) -> list[str]:
    """Read a list of strings that `read_header` skipped."""
    return [each.decode(errors="replace") for each in _raw_strings(path, array)]


def _raw_strings(path: Path, array: LongArray) -> list[bytes]:
    with path.open("rb") as file:
        file.seek(array.offset)
        return [file.read(int.from_bytes(file.read(8), "little")) for _ in range(array.length)]


def vocabulary_sample(path: Path, tokens: LongArray) -> bytes:
    """Return the stored bytes of a few tokens, which any file with the same tokenizer also has."""
    first = min(tokens.length, _COMPARED_TOKENS.start)
    raw = _raw_strings(path, tokens._replace(length=min(tokens.length, first + _SAMPLE_TOKENS)))
    return b"".join(len(each).to_bytes(8, "little") + each for each in raw[first:])


def has_vocabulary_sample(path: Path, sample: bytes) -> bool:
    """Whether the file has this `vocabulary_sample`. This is far quicker than reading its
    header.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        key = data.find(b"tokenizer.ggml.tokens", 0, MAX_TEXT_BYTES)
        return key >= 0 and data.find(sample, key, key + (1 << 16)) >= 0


def _not_gguf(start: bytes) -> str | None:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return "is empty. Download it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the file."
    if text.startswith(b"<"):
        return "is a web page, not a model. Download the file itself, by the page's download link."
    if start[:4] in (b"tjgg", b"lmgg", b"fmgg"):
        return "is in the old GGML format, which engines no longer load. Get its GGUF version."
    if not start.startswith(b"GGUF"):
        return "is not a GGUF file. Get the model's GGUF version."
    version = int.from_bytes(start[4:8], "little")
    if version and not version & 0xFFFF:
        return "was written for a machine of the other byte order. Get the usual build of it."
    if len(start) >= 8 and version not in (2, 3):
        return f"is GGUF version {version}; engines load 2 and 3. Get a current conversion."
    return None


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 8
        self._strings = 0

    def header(self) -> Header:
        tensor_count = self._count("tensors", MAX_TENSORS)
        metadata: dict[str, Any] = {}
        for _ in range(self._count("metadata keys", MAX_KEYS)):
            if (key := self._text()) in metadata:
                raise _Damaged(f"the key {key[:80]!r} appears twice")
            metadata[key] = self._value(self._one("I"))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment.bit_count() != 1 or alignment < 0:
            raise _Damaged("its alignment is not a power of two")
        return Header(metadata, self._tensors(tensor_count, alignment), self._at)

    def _tensors(self, count: int, alignment: int) -> list[Tensor]:
        entries = []
        for _ in range(count):
            name, dimensions = self._text(), self._one("I")
            if not 1 <= dimensions <= 4:
                raise _Damaged(f"the tensor {name[:80]!r} has {dimensions} dimensions")
            *shape, type_id, offset = self._unpack(f"{dimensions}QIQ")
            entries.append((offset, name, shape, type_id))
        if len({name for _, name, *_ in entries}) < count:
            raise _Damaged("two tensors have the same name")
        entries.sort()
        data_start = self._at + -self._at % alignment
        ends = [offset for offset, *_ in entries[1:]] + [len(self._data) - data_start]
        tensors, needed = [], 0
        for (offset, name, shape, type_id), end in zip(entries, ends, strict=False):
            elements = math.prod(shape)
            if type_id in TENSOR_TYPES:
                type_name, block, block_bytes = TENSOR_TYPES[type_id]
                if shape[0] % block:
                    raise _Damaged(f"the rows of {name[:80]!r} are not whole {type_name} blocks")
                size = elements // block * block_bytes
            else:  # Tensors are stored with no gaps, so the next one's offset gives the size.
                type_name, size = f"type {type_id}", max(end - offset, 1)
            tensors.append(Tensor(name, type_name, elements, size))
            needed = max(needed, data_start + offset + size)
        if needed > len(self._data):
            raise _Truncated(f"it has {len(self._data):,} of {needed:,} bytes")
        return tensors

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._one(self._scalar_code(kind))
        kind, length = self._one("I"), self._count("array items", MAX_STRINGS)
        if kind == _STRING:
            return self._skip_strings(length)
        code = self._scalar_code(kind)
        if length <= MAX_LAYERS:
            return list(self._unpack(f"{length}{code}"))
        self._at += length * struct.calcsize(code)
        return LongArray(length)

    def _skip_strings(self, count: int) -> LongArray:
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise _Damaged(f"it holds over {MAX_STRINGS:,} strings")
        data, at, length_at = self._data, self._at, struct.Struct("<Q").unpack_from
        offsets, done = [], 0
        for stop in (min(count, _COMPARED_TOKENS.start), min(count, _COMPARED_TOKENS.stop), count):
            for _ in range(stop - done):
                at += 8 + length_at(data, at)[0]
            offsets.append(at)
            done = stop
        if at - self._at > MAX_TEXT_BYTES:
            raise _Damaged("a list of strings is absurdly long")
        start, self._at = self._at, at
        return LongArray(count, hashlib.sha256(data[offsets[0] : offsets[1]]).hexdigest(), start)

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise _Damaged("it nests arrays" if kind == _ARRAY else f"{kind} is not a value type")
        return _SCALARS[kind]

    def _text(self) -> str:
        length = self._count("bytes in one string", MAX_TEXT_BYTES)
        return bytes.decode(self._one(f"{length}s"), errors="replace")

    def _count(self, what: str, limit: int) -> int:
        count: int = self._one("Q")
        if count > limit:
            raise _Damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _one(self, code: str) -> Any:
        return self._unpack(code)[0]

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._at)
        self._at += struct.calcsize(f"<{codes}")
        return values
