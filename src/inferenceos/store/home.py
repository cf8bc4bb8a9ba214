"""Keeps the folder that holds our state private to its owner."""

import contextlib
from pathlib import Path

from inferenceos.atomic import write_text
from inferenceos.errors import BadInput
from inferenceos.store.scrub import scrubbed_json, scrubbed_log

_SCRUBBED = ".scrubbed"
_OUR_ENTRIES = frozenset(
    f"store.sqlite3 store.sqlite3-journal reports logs keys deployments signing.key benchmarks "
    f"cache prompts measuring.lock {_SCRUBBED}".split()
)


def prepare_home(folder: Path) -> None:
    """Create the data folder, make it private, and scrub the files of older releases once.

    Errors are ignored here. Whatever needs to write to the folder reports them later.
    """
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_private(folder)
        if not (folder / _SCRUBBED).exists():
            _scrub_files(folder)
            (folder / _SCRUBBED).touch(mode=0o600)


def _make_private(folder: Path) -> None:
    """Remove other users' access. If the folder also holds other files, change only ours."""
    entries = list(folder.iterdir())
    ours = [path for path in entries if path.name in _OUR_ENTRIES]
    if len(ours) < len(entries):
        for name in ("reports", "logs", "deployments", "benchmarks"):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
    for path in [folder, *ours] if len(ours) == len(entries) else ours:
        if (mode := path.stat().st_mode) & 0o077 and path.name != "cache":
            path.chmod(mode & ~0o077)


def _scrub_files(folder: Path) -> None:
    """Scrub the logs, reports and deployments. The store is scrubbed by its own migration."""
    for pattern, scrubbed in (
        ("logs/inferenceos.log*", scrubbed_log),
        ("reports/*Z-*.json", scrubbed_json),
    ):
        for path in folder.glob(pattern):
            text = path.read_text(encoding="utf-8", errors="replace")
            if (clean := scrubbed(text)) != text:
                write_text(path, clean)
    for path in folder.glob("deployments/*.json"):
        _scrub_deployment(path, folder)


def _scrub_deployment(path: Path, folder: Path) -> None:
    from inferenceos.store.deployment import Deployment, read_deployment, write_deployment

    with contextlib.suppress(BadInput):  # Only a file with a valid signature is signed again.
        text = read_deployment(path, folder).model_dump_json()
        if (clean := scrubbed_json(text)) != text:
            write_deployment(Deployment.model_validate_json(clean), path, folder)
