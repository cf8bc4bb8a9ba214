"""SHA-256 digests. A file's digest is cached until the file changes."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from inferenceos.atomic import write_text


def text_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def files_digest(paths: Iterable[Path], cache: Path) -> str:
    """Return the digest of a single file, or a digest of the digests of several."""
    digests = [_file_digest(path, cache) for path in paths]
    return digests[0] if len(digests) == 1 else text_digest(*digests)


def cached_digest_file(path: Path, cache: Path) -> Path:
    stat = path.stat()
    # The ctime reveals a rewrite even if the mtime was restored afterwards.
    stamp = text_digest(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return cache / "digests" / stamp


def _file_digest(path: Path, cache: Path) -> str:
    if (cached := cached_digest_file(path, cache)).exists():
        return cached.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    write_text(cached, digest)
    return digest
