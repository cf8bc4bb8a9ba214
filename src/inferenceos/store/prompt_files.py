"""The prompt cache's files. Each snapshot is a folder with a manifest and the engine's own files.

The snapshots of one model, build and cache layout share a parent folder, named by their identity.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128

from inferenceos.measure.fingerprint import Fingerprint
from inferenceos.options import PromptCacheLimits
from inferenceos.record import Record

STATE = "state"
_MANIFEST, _ENABLED = "manifest.json", "enabled"
_DAY_SECONDS = 86400


class Manifest(Record):
    model: str
    model_digest: str
    fingerprint: Fingerprint
    tokens: int
    is_opening: bool = False
    """Whether it holds only a system prompt and tools."""
    checksums: dict[str, str] = {}  # noqa: RUF012 - pydantic copies it
    size_bytes: int = 0


class Snapshot(NamedTuple):
    path: Path
    manifest: Manifest

    @property
    def fingerprint(self) -> Fingerprint:
        return self.manifest.fingerprint

    @property
    def used_at(self) -> float:
        return _used_at(self.path)

    def link_into(self, folder: Path) -> bool:
        """Make the files available to the engine. Return False if one is missing or altered."""
        try:
            for name in self.manifest.checksums:
                (folder / name).hardlink_to(self.path / name)
        except FileNotFoundError:
            return False
        self.mark_used()
        return _checksums(folder) == self.manifest.checksums

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def prompts_dir(data_dir: Path) -> Path:
    return data_dir / "prompts"


class SnapshotFolder:
    """The snapshots of one identity. Other services and `cache clear` may change it at any time."""

    def __init__(self, root: Path, identity: str, limits: PromptCacheLimits) -> None:
        self.path = root / identity
        self._root, self._limits = root, limits
        self._known: dict[str, Snapshot | None] = {}

    def snapshots(self) -> list[Snapshot]:
        names = _names_in(self.path)
        self._known = {
            name: self._known[name] if name in self._known else _read(self.path / name)
            for name in names
        }
        return [each for each in self._known.values() if each]

    def add(self, folder: Path, manifest: Manifest) -> Snapshot:
        """Move the state out of the engine's folder. One rename makes the snapshot appear whole."""
        files = list(folder.glob(f"{STATE}*"))
        details: dict[str, Any] = {"checksums": _checksums(folder)}
        details["size_bytes"] = sum(path.stat().st_size for path in files)
        manifest = manifest.model_copy(update=details)
        (staging := folder / secrets.token_hex(8)).mkdir(mode=0o700)
        try:
            for path in files:
                path.rename(staging / path.name).chmod(0o600)
            (staging / _MANIFEST).touch(mode=0o600)
            (staging / _MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
            self.create()
            return Snapshot(staging.rename(self.path / staging.name), manifest)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def create(self) -> None:
        for each in (self._root, self.path):
            each.mkdir(mode=0o700, exist_ok=True)

    def make_room(self, size_bytes: int = 0) -> bool:
        """Remove old snapshots of any model until one of this size fits. Return whether it does."""
        limits, now = self._limits, time.time()
        self._root.mkdir(mode=0o700, exist_ok=True)
        stored = sorted((_used_at(path), _size(path), path) for path in _snapshot_paths(self._root))
        total = sum(size for _, size, _ in stored)
        free = shutil.disk_usage(self._root).free
        allowed = min(limits.max_bytes, total + free - limits.free_disk_bytes)
        fits = size_bytes <= allowed
        for used_at, size, path in stored:
            is_expired = now - used_at > limits.max_days * _DAY_SECONDS
            if is_expired or total + size_bytes * fits > allowed:
                shutil.rmtree(path, ignore_errors=True)
                total -= size
        return fits


def all_snapshots(root: Path) -> list[Snapshot]:
    return list(filter(None, map(_read, _snapshot_paths(root))))


def remove_all(root: Path) -> None:
    """Remove every snapshot, including any whose manifest is damaged."""
    for path in _snapshot_paths(root):
        shutil.rmtree(path, ignore_errors=True)


def enabled_marks(root: Path, file_bytes: int | None = None) -> list[Path]:
    """List the marks of the models that have the cache on. A size spares hashing the weights."""
    return sorted((root / _ENABLED).glob(f"{file_bytes or '*'}-*"))


def enabled_mark(root: Path, file_bytes: int, digest: str) -> Path:
    """Return the file whose presence records the user's consent. It holds the model's name."""
    return root / _ENABLED / f"{file_bytes}-{digest}"


def _snapshot_paths(root: Path) -> Iterator[Path]:
    for identity in _names_in(root):
        yield from (root / identity / name for name in _names_in(root / identity))


def _names_in(folder: Path) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [each.name for each in entries if each.is_dir(follow_symlinks=False)]
    return []


def _read(path: Path) -> Snapshot | None:
    with contextlib.suppress(OSError, ValueError):
        manifest = Manifest.model_validate_json((path / _MANIFEST).read_bytes())
        if all(Path(name).name == name for name in manifest.checksums):
            return Snapshot(path, manifest)
    return None


def _used_at(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _size(path: Path) -> int:
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        return sum(each.stat().st_size for each in entries)
    return 0


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in folder.glob(f"{STATE}*"):
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, xxh3_128).hexdigest()
    return checksums
