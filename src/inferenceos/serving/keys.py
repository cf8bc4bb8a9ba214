"""The key that clients must present."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

import psutil

from inferenceos.errors import BadInput
from inferenceos.machine import host
from inferenceos.settings import Settings

_MAX_KEY_BYTES = 4096


@contextlib.contextmanager
def key_file(settings: Settings) -> Iterator[tuple[str, Path]]:
    """The user's own file, or a new one of ours that lasts as long as the block."""
    if settings.api_key_file:
        path = settings.api_key_file.expanduser().absolute()
        yield _read_key(path), path
        return
    folder, owner = settings.data_dir / "keys", psutil.Process()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _sweep(folder)
    # The name says whose it is, so that a file orphaned by a kill can be told from one in use.
    path = folder / f"{owner.pid}-{owner.create_time():.0f}-{secrets.token_hex(4)}.key"
    try:
        host.write_private(path, key := secrets.token_urlsafe(32))
        yield key, path
    finally:
        path.unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    for path in folder.glob("*-*-*.key"):
        # Whatever cannot be checked is kept.
        with contextlib.suppress(ValueError, OSError, psutil.AccessDenied):
            pid, started = map(int, path.name.split("-")[:2])
            if not _is_running(pid, started):
                path.unlink()


def _is_running(pid: int, started: int) -> bool:
    try:
        process = psutil.Process(pid)
        return (
            abs(process.create_time() - started) <= 2 and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.NoSuchProcess:
        return False


def _read_key(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            words = file.read(_MAX_KEY_BYTES).split()
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise BadInput(f"Cannot read the key file {path}: {cause}.") from None
    # The engine would take a comma or a quote as part of a list of keys.
    if (
        len(words) != 1
        or not (words[0].isascii() and words[0].isprintable())
        or {*',"'} & {*words[0]}
    ):
        raise BadInput(f"{path} must hold one key, of ASCII characters with no comma or quote.")
    return words[0]
