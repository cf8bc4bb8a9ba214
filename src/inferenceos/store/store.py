"""Runs, trials and saved setups, in one SQLite file. Saved setups are only ever added."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from inferenceos.errors import InferenceOSError
from inferenceos.measure.statistics import Interval
from inferenceos.measure.trial import Trial
from inferenceos.record import Record
from inferenceos.setup import Setup, Value
from inferenceos.store.migrations import MIGRATIONS, migrate, version_of

_BUSY_SECONDS = 30
_REMEMBERED_STEPS = 500


class Subject(Record):
    """What a run measured, and the conditions that its result is tied to."""

    model_path: str
    model_digest: str
    model_file_bytes: int
    context: int
    workload: str
    power_source: str
    machine: dict[str, str]
    start: Setup


class Saved(Record):
    subject: Subject
    setup: Setup
    prior: Setup
    engine_digest: str
    draft_digest: str | None = None
    speedup: Interval
    device_bytes: int = 0
    """GPU memory that it took with its context full."""
    saved_at: datetime


class Step(Record):
    """One thing that a search tried, with the predicted gain beside the measured."""

    changes: dict[str, Value | None]
    why: str
    verdict: str
    predicted: float | None = None
    measured: float | None = None
    predicted_acceptance: float | None = None
    measured_acceptance: float | None = None


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def begin(self, kind: str, subject: Subject, study: str, request: str, family: str) -> "Run":
        """Trials of one `study` can stand in for each other; runs of one `request` are repeats."""
        key = (subject.model_digest, subject.context, subject.workload)
        cursor = self._database.execute(
            "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL)",
            (kind, datetime.now(UTC).isoformat(), *key, subject.model_dump_json(), study, request),
        )
        return Run(self._database, cursor.lastrowid or 0, study, request, family)

    def latest_tune(
        self, digest: str | None = None, context: int | None = None, workload: str | None = None
    ) -> Subject | None:
        """The last finished tune that matches whatever is given."""
        row = self._database.execute(
            """SELECT subject FROM runs WHERE kind = 'tune' AND result IS NOT NULL
            AND model_digest = coalesce(?, model_digest) AND context = coalesce(?, context)
            AND workload = coalesce(?, workload) ORDER BY id DESC""",
            (digest, context, workload),
        ).fetchone()
        return Subject.model_validate_json(row[0]) if row else None

    def latest_state(self, digest: str | None) -> Any:
        """How the last measured setup stood against its baseline."""
        row = self._database.execute(
            """SELECT json_extract(result, '$.state') AS state FROM runs WHERE state IS NOT NULL
            AND model_digest = coalesce(?, model_digest) ORDER BY id DESC""",
            (digest,),
        ).fetchone()
        return row[0] if row else None

    def saved(
        self, digest: str | None, context: int | None, workload: str | None, power_source: str
    ) -> Saved | None:
        """The latest that matches whatever is given; for this power source, if there is one."""
        row = self._database.execute(
            """SELECT body, checksum FROM setups WHERE model_digest = coalesce(?, model_digest)
            AND context = coalesce(?, context) AND workload = coalesce(?, workload)
            ORDER BY power_source = ? DESC, id DESC""",
            (digest, context, workload, power_source),
        ).fetchone()
        if row and _checksum(row[0]) != row[1]:
            raise sqlite3.DatabaseError("a saved setup fails its integrity check")
        return Saved.model_validate_json(row[0]) if row else None

    def knows_size(self, file_bytes: int) -> bool:
        query = "SELECT 1 FROM runs WHERE json_extract(subject, '$.model_file_bytes') = ?"
        return self._database.execute(query, (file_bytes,)).fetchone() is not None

    def was_tuned_at(self, path: Path) -> bool:
        query = "SELECT 1 FROM setups WHERE json_extract(body, '$.subject.model_path') = ?"
        return self._database.execute(query, (str(path),)).fetchone() is not None

    def latest_trial(self, subject: Subject, purpose: str) -> Trial | None:
        row = self._database.execute(
            """SELECT body FROM runs JOIN trials ON run = runs.id
            WHERE model_digest = ? AND context = ? AND workload = ? AND purpose = ?
            AND json_extract(body, '$.failure') IS NULL AND json_extract(body, '$.spoiled') IS NULL
            ORDER BY runs.id DESC, trials.id DESC""",
            (subject.model_digest, subject.context, subject.workload, purpose),
        ).fetchone()
        return Trial.model_validate_json(row[0]) if row else None


@dataclass(frozen=True)
class Run:
    """One command's entry in the store. Each write is committed at once."""

    _database: sqlite3.Connection
    id: int
    study: str
    request: str
    family: str

    def add_trial(self, trial: Trial) -> None:
        row = (self.id, trial.purpose, trial.model_dump_json())
        self._database.execute("INSERT INTO trials VALUES (NULL, ?, ?, ?)", row)

    def add_step(self, step: Step) -> None:
        row = (self.id, self.family, step.model_dump_json())
        self._database.execute("INSERT INTO steps VALUES (NULL, ?, ?, ?)", row)

    def recall(self, key: str) -> str | None:
        row = self._database.execute("SELECT body FROM memos WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def remember(self, key: str, text: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", (key, text))

    def earlier_steps(self) -> list[Step]:
        """On this machine and model family."""
        query = "SELECT body FROM steps WHERE family = ? ORDER BY id DESC LIMIT ?"
        rows = self._database.execute(query, (self.family, _REMEMBERED_STEPS))
        return [Step.model_validate_json(body) for (body,) in rows]

    def interrupted_trials(self) -> list[Trial]:
        """Those of the tunes of this study that were cut short since the last that finished."""
        rows = self._database.execute(
            """SELECT body FROM runs JOIN trials ON run = runs.id
            WHERE study = :study AND kind = 'tune' AND runs.id != :id AND runs.id > (
                SELECT coalesce(max(id), 0) FROM runs
                WHERE study = :study AND kind = 'tune' AND result IS NOT NULL)
            ORDER BY trials.id""",
            {"study": self.study, "id": self.id},
        )
        return [Trial.model_validate_json(body) for (body,) in rows]

    def earlier_result(self) -> str | None:
        """Of the last finished run that was asked for the same."""
        row = self._database.execute(
            """SELECT result FROM runs WHERE study = ? AND request = ? AND result IS NOT NULL
            ORDER BY id DESC""",
            (self.study, self.request),
        ).fetchone()
        return str(row[0]) if row else None

    def replace_subject(self, subject: Subject) -> None:
        query = "UPDATE runs SET subject = ? WHERE id = ?"
        self._database.execute(query, (subject.model_dump_json(), self.id))

    def finish(self, result: Record, saved: Saved | None = None) -> None:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            if saved:
                on, body = saved.subject, saved.model_dump_json()
                key = (on.model_digest, on.context, on.workload, on.power_source)
                self._database.execute(
                    "INSERT INTO setups VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                    (self.id, *key, body, _checksum(body)),
                )
            self._database.execute(
                "UPDATE runs SET result = ? WHERE id = ?", (result.model_dump_json(), self.id)
            )


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()


@contextlib.contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    path = folder / "store.sqlite3"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(
            sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)
        ) as database:
            if version_of(database) > len(MIGRATIONS):
                raise InferenceOSError(f"{path} is from a newer InferenceOS. Upgrade to use it.")
            migrate(database)
            yield Store(database)
    except sqlite3.DatabaseError as error:
        raise InferenceOSError(
            f"The store {path} cannot be used: {error}. It was left as it is. If it is damaged, "
            "restore it from a backup, or move it aside to start afresh."
        ) from error
