"""Checks the store without changing it."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inferenceos.measure.trial import Trial
from inferenceos.record import Record
from inferenceos.store import Saved, Step, Subject, parsed
from inferenceos.store.knowledge import EventDetail
from inferenceos.store.migrations import MIGRATIONS, checksum, store_path, version_of
from inferenceos.store.store import UNAPPROVED_TUNE
from inferenceos.store.tune_result import TuneResult
from inferenceos.workflows.diagnose.diagnose import Diagnosis

_RESULTS = "SELECT id, result FROM runs WHERE result IS NOT NULL AND kind"
_RECORDS: tuple[tuple[str, str, type[Record]], ...] = (
    ("setup", "SELECT id, body FROM setups", Saved),
    ("run", "SELECT id, subject FROM runs", Subject),
    ("run", f"{_RESULTS} IN ('tune', '{UNAPPROVED_TUNE}')", TuneResult),
    ("run", f"{_RESULTS} = 'diagnose'", Diagnosis),
    ("run", f"{_RESULTS} NOT IN ('tune', 'diagnose')", EventDetail),
    ("trial", "SELECT id, body FROM trials", Trial),
    ("step", "SELECT id, body FROM steps", Step),
    ("event", "SELECT id, body FROM events", EventDetail),
)


class Health(Record):
    path: str
    version: int | None = None
    rows: dict[str, int] = {}  # noqa: RUF012 - pydantic copies it
    problems: tuple[str, ...] = ()
    healthy: bool = True


def health(folder: Path) -> Health:
    """Check the store's integrity and parse its records, without creating or migrating it."""
    path, version, rows, problems = store_path(folder), None, {}, list[str]()
    if not path.exists():
        return Health(path=str(path))
    try:
        with _read_only(path) as database:
            if (version := version_of(database)) > len(MIGRATIONS):
                raise sqlite3.DatabaseError("it is from a newer InferenceOS")
            for table in ("runs", "trials", "steps", "setups") if version else ():
                rows[table] = database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
            problems.extend(_problems(database, version))
    except sqlite3.DatabaseError as error:
        problems.append(str(error))
    return Health(
        path=str(path), version=version, rows=rows, problems=tuple(problems), healthy=not problems
    )


@contextlib.contextmanager
def _read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the database without writing to it.

    A writer that was killed leaves a journal that SQLite must roll back. In that case a temporary
    copy is opened instead.
    """
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        try:
            version_of(database)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_READONLY_ROLLBACK":
                raise
        else:
            yield database
            return
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(f"{path}-journal", folder)
        with contextlib.closing(sqlite3.connect(shutil.copy(path, folder))) as database:
            yield database


def _problems(database: sqlite3.Connection, version: int) -> Iterator[str]:
    yield from (row for (row,) in database.execute("PRAGMA integrity_check") if row != "ok")
    for table, *_ in database.execute("PRAGMA foreign_key_check"):
        yield f"a row of {table} refers to nothing"
    if not version:
        return
    for number, body, expected in database.execute("SELECT id, body, checksum FROM setups"):
        if checksum(body) != expected:
            yield f"setup {number} fails its check"
    for name, query, kind in _RECORDS:
        for number, body in database.execute(query) if name != "event" or version > 1 else ():
            try:
                parsed(kind, body)
            except sqlite3.DatabaseError:
                yield f"{name} {number} does not parse"
