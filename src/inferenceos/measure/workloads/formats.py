"""Recognises the kinds of file that cannot be a workload, so that none is read as prompts."""

import json
import re

_SIGNATURES = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\x1f\x8b": "a gzip file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"\xfd7zXZ": "an xz file",
    b"BZh9": "a bzip2 file",
    b"PK\x03\x04": "an Excel workbook (xlsx) or another ZIP archive",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    b"SQLite format 3\0": "an SQLite database",
    b"GGUF\x03": "a model",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "rich text (RTF)",
    b"<?xml": "XML",
    b"<!DOCTYPE html": "a web page",
    b"<!doctype html": "a web page",
    b"version https://git-lfs": "a Git LFS pointer, and not the file that it points to",
}
_SUFFIXES = {
    ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".xml": "XML", ".html": "a web page",
    ".htm": "a web page",
}  # fmt: skip
# A prompt may have a colon, so only nesting or one of the APIs' own keys counts as YAML.
_YAML = re.compile(
    r"""
    (?: \#.*\n | ---\ *\n | %YAML.*\n | \ *\n | [a-z_]+:\ .*\n )*
    (?: [a-z_]+: (?:\ +[|>]-?)? \ *\n+ (?: \ +\S | -\  )
      | -\ [a-z_]+: .*\n\ +\S
      | -\ (?: prompt | messages | role | instruction | question | input ):\s
      | (?: max_tokens | temperature ):\ [\d.]+\n )
    """,
    re.VERBOSE,
)


def foreign_format(head: bytes, suffix: str) -> str | None:
    """Name the file's format from its first bytes, or return None for UTF-8 that we can read."""
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return name
    if not (encoding := json.detect_encoding(head)).startswith("utf-8"):
        return f"{encoding[:6].upper()} text, not UTF-8"
    if b"\0" in head:
        return "a binary file or UTF-16 text, not UTF-8"
    text = head.decode(encoding, errors="replace").replace("\r\n", "\n")
    return _SUFFIXES.get(suffix) or ("YAML" if _YAML.match(text) else None)
