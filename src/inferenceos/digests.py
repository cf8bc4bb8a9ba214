"""SHA-256 of large files, each hashed once for as long as it stays untouched."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from inferenceos.atomic import write_text


def text_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def files_digest(paths: Iterable[Path], cache: Path) -> str:
    """One file's own digest, or a digest of several files' digests."""
    digests = [_file_digest(path, cache / "digests") for path in paths]
    return digests[0] if len(digests) == 1 else text_digest(*digests)


def _file_digest(path: Path, folder: Path) -> str:
    stat = path.stat()
    # The change time catches a rewrite whose modification time was put back.
    note = folder / text_digest(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if note.exists():
        return note.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    write_text(note, digest)
    return digest
