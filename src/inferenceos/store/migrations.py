"""The store's schema, as numbered steps. A released step is never edited: add another."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from inferenceos.errors import InferenceOSError
from inferenceos.record import Record
from inferenceos.store.scrub import scrubbed_json

R = TypeVar("R", bound=Record)
_BUSY_SECONDS = 30
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE runs (
            id INTEGER PRIMARY KEY, kind TEXT NOT NULL, started TEXT NOT NULL,
            model_digest TEXT NOT NULL, context INTEGER NOT NULL, workload TEXT NOT NULL,
            subject TEXT NOT NULL, study TEXT NOT NULL, request TEXT NOT NULL, result TEXT)""",
        "CREATE INDEX runs_by_study ON runs (study)",
        """CREATE TABLE trials (
            id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs,
            purpose TEXT NOT NULL, body TEXT NOT NULL)""",
        "CREATE INDEX trials_by_run ON trials (run)",
        """CREATE TABLE steps (
            id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs,
            family TEXT NOT NULL, body TEXT NOT NULL)""",
        "CREATE INDEX steps_by_family ON steps (family)",
        """CREATE TABLE setups (
            id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs,
            model_digest TEXT NOT NULL, context INTEGER NOT NULL, workload TEXT NOT NULL,
            power_source TEXT NOT NULL, body TEXT NOT NULL, checksum TEXT NOT NULL)""",
        "CREATE TABLE memos (key TEXT PRIMARY KEY, body TEXT NOT NULL)",
    ),
    (
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY, at TEXT NOT NULL, kind TEXT NOT NULL, body TEXT NOT NULL)""",
        "CREATE INDEX runs_by_model ON runs (model_digest, kind)",
        "ALTER TABLE setups ADD COLUMN undoes INTEGER REFERENCES setups",
        *(
            f"""CREATE TRIGGER {table}_no_{change} BEFORE {change} ON {table}
            BEGIN SELECT RAISE(ABORT, 'the history is only ever added to'); END"""
            for table in ("events", "setups")
            for change in ("update", "delete")
        ),
    ),
    (
        # Release 0.2.0 kept engines' error messages, which can quote a prompt.
        "DROP TRIGGER events_no_update",
        "UPDATE events SET body = scrubbed(body) WHERE body != scrubbed(body)",
        """CREATE TRIGGER events_no_update BEFORE update ON events
        BEGIN SELECT RAISE(ABORT, 'the history is only ever added to'); END""",
        "UPDATE trials SET body = scrubbed(body) WHERE body != scrubbed(body)",
        "UPDATE steps SET body = scrubbed(body) WHERE body != scrubbed(body)",
        "UPDATE runs SET result = scrubbed(result) WHERE result != scrubbed(result)",
    ),
)


def store_path(folder: Path) -> Path:
    return folder / "store.sqlite3"


def checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()


def version_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def migrate(database: sqlite3.Connection) -> None:
    if version_of(database) == len(MIGRATIONS):
        return
    if (state := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(state)
    database.create_function("scrubbed", 1, lambda text: text and scrubbed_json(text))
    database.execute("PRAGMA secure_delete = ON")
    database.execute("VACUUM")  # Free space may hold old copies of the rows that are scrubbed.
    with database:
        database.execute("BEGIN IMMEDIATE")  # Another command may be migrating at the same time.
        for statements in MIGRATIONS[version_of(database) :]:
            for statement in statements:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def parsed(kind: type[R], text: str) -> R:
    try:
        return kind.model_validate_json(text)
    except ValidationError:
        raise sqlite3.DatabaseError(f"a stored {kind.__name__} does not parse") from None


@contextlib.contextmanager
def open_database(folder: Path) -> Iterator[sqlite3.Connection]:
    path = store_path(folder)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    try:
        with contextlib.closing(
            sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        ) as database:
            if version_of(database) > len(MIGRATIONS):
                raise InferenceOSError(f"{path} is from a newer InferenceOS. Upgrade to use it.")
            migrate(database)
            yield database
    except sqlite3.DatabaseError as error:
        raise InferenceOSError(
            f"The store {path} cannot be used: {error}. It was left as it is. If it is damaged, "
            "restore it from a backup, or move it aside to start afresh."
        ) from error
