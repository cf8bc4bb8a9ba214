"""The store's schema, as numbered steps. A released step is never edited: add another."""

import sqlite3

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
)


def version_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def migrate(database: sqlite3.Connection) -> None:
    if version_of(database) == len(MIGRATIONS):
        return
    with database:
        database.execute("BEGIN IMMEDIATE")  # Another command may be doing the same.
        for statements in MIGRATIONS[version_of(database) :]:
            for statement in statements:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
