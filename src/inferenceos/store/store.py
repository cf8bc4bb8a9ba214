"""Runs, trials and saved setups, in one SQLite file. Saved setups are only ever added."""

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from inferenceos.measure.statistics import Interval
from inferenceos.measure.trial import Trial
from inferenceos.record import Record
from inferenceos.setup import Setup
from inferenceos.store.migrations import checksum, open_database, parsed
from inferenceos.store.step import Step

_REMEMBERED_STEPS = 500
UNAPPROVED_TUNE = "unapproved tune"
"""The run kind for `optimize` without --yes. `inferenceos start` ignores such a run."""
ContextSource = Literal["option", "flags", "ollama", "default"]
"""Where a context size came from.

"option" is --context, or a size carried over from an earlier tune. "flags" is the engine flags
after `--`. "ollama" is the size that Ollama gives the model, and "default" is our own default.
"""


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
    manifest: str | None = None
    """The path of the model's Ollama manifest, if it was named as an Ollama model."""
    context_source: ContextSource | None = None


class Saved(Record):
    subject: Subject
    setup: Setup
    prior: Setup
    engine_digest: str
    draft_digest: str | None = None
    speedup: Interval | None
    """The confirmed gain, or None for a setup that was never tuned and that a rollback restored."""
    device_bytes: int = 0
    """The GPU memory that the setup used with its context full."""
    saved_at: datetime


class Change(NamedTuple):
    id: int
    saved: Saved
    earlier: Saved | None
    """The saved record of the setup that this change replaced, if there is one."""


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def begin(self, kind: str, subject: Subject, study: str, request: str, family: str) -> "Run":
        """Record the start of a run.

        Runs with the same `study` can reuse each other's trials. If they also have the same
        `request`, they are repeats. Runs with the same `family` learn from each other's steps.
        """
        key = (subject.model_digest, subject.context, subject.workload)
        cursor = self._database.execute(
            "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL)",
            (kind, datetime.now(UTC).isoformat(), *key, subject.model_dump_json(), study, request),
        )
        return Run(self._database, cursor.lastrowid or 0, study, request, family)

    def latest_tune(
        self,
        digest: str | None = None,
        context: int | None = None,
        workload: str | None = None,
        unapproved: bool = False,
    ) -> Subject | None:
        """Return the subject of the last matching finished run that tuned or saved a setup."""
        row = self._database.execute(
            """SELECT subject FROM runs WHERE result IS NOT NULL
            AND (kind IN ('tune', ?) OR id IN (SELECT run FROM setups))
            AND model_digest = coalesce(?, model_digest) AND context = coalesce(?, context)
            AND workload = coalesce(?, workload) ORDER BY id DESC""",
            (UNAPPROVED_TUNE if unapproved else None, digest, context, workload),
        ).fetchone()
        return parsed(Subject, row[0]) if row else None

    def latest_result(self, kind: str, subject: Subject) -> str | None:
        """Return the result of the last run of this kind, on the same setup and conditions."""
        row = self._database.execute(
            """SELECT result FROM runs WHERE model_digest = ? AND kind = ?
            AND json_remove(subject, '$.context_source') = json_remove(?, '$.context_source')
            AND result IS NOT NULL ORDER BY id DESC""",
            (subject.model_digest, kind, subject.model_dump_json()),
        ).fetchone()
        return str(row[0]) if row else None

    def last_search(self, wanted: Subject) -> tuple[Subject, str, list[Trial]] | None:
        """Return the subject, result and trials of the last tune that got past its pilot trials.

        If no tune did, return those of the last tune.
        """
        row = self._database.execute(
            """SELECT id, subject, result FROM runs WHERE kind IN ('tune', ?) AND result IS NOT NULL
            AND (model_digest, context, workload) = (?, ?, ?)
            ORDER BY EXISTS (SELECT 1 FROM trials WHERE run = runs.id AND purpose != 'pilot') DESC,
            id DESC""",
            (UNAPPROVED_TUNE, wanted.model_digest, wanted.context, wanted.workload),
        ).fetchone()
        if not row:
            return None
        trials = self._database.execute(
            "SELECT body FROM trials WHERE run = ? ORDER BY id", row[:1]
        )
        subject = parsed(Subject, row[1])
        return subject, row[2], [parsed(Trial, body) for (body,) in trials]

    def add_event(self, kind: str, event: Record) -> None:
        row = (datetime.now(UTC).isoformat(), kind, event.model_dump_json())
        self._database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?)", row)

    def latest_state(self, digest: str | None) -> Any:
        """Return the state, such as "degraded", that the latest run found against its baseline."""
        row = self._database.execute(
            """SELECT json_extract(result, '$.state') AS state FROM runs WHERE state IS NOT NULL
            AND model_digest = coalesce(?, model_digest) ORDER BY id DESC""",
            (digest,),
        ).fetchone()
        return row[0] if row else None

    def saved(
        self, digest: str | None, context: int | None, workload: str | None, power_source: str
    ) -> Saved | None:
        """Return the latest saved setup that matches the filters, preferring this power source."""
        row = self._database.execute(
            """SELECT body, checksum FROM setups WHERE model_digest = coalesce(?, model_digest)
            AND context = coalesce(?, context) AND workload = coalesce(?, workload)
            ORDER BY power_source = ? DESC, id DESC""",
            (digest, context, workload, power_source),
        ).fetchone()
        return _checked(*row) if row else None

    def last_change(self, subject: Subject) -> Change | None:
        """Return the latest saved change that is not a rollback and has not been rolled back."""
        rows = self._database.execute(
            """SELECT id, body, checksum FROM setups
            WHERE (model_digest, context, workload, power_source) = (?, ?, ?, ?) AND undoes IS NULL
            AND id NOT IN (SELECT undoes FROM setups WHERE undoes IS NOT NULL)
            ORDER BY id DESC LIMIT 2""",
            (subject.model_digest, subject.context, subject.workload, subject.power_source),
        ).fetchall()
        if not rows:
            return None
        last, *before = (_checked(*row[1:]) for row in rows)
        replaced = (s for s in before if s.setup.with_flags(last.prior.flags) == last.prior)
        return Change(rows[0][0], last, next(replaced, None))

    def baseline_trials(self, digest: str, setup: Setup) -> list[Trial]:
        """Return the trials of the last run that tuned, saved or took a baseline of the setup."""
        rows = self._database.execute(
            """SELECT run, body FROM runs JOIN trials ON run = runs.id
            WHERE model_digest = ?1 AND purpose IN ('observe', 'confirm')
            AND (kind IN ('tune', 'baseline') OR run IN (
                SELECT run FROM setups WHERE json_extract(body, '$.setup') = json(?2)))
            AND json_extract(body, '$.setup') = json(?2)
            AND json_extract(body, '$.failure') IS NULL AND json_extract(body, '$.spoiled') IS NULL
            ORDER BY runs.id DESC LIMIT 20""",
            (digest, setup.model_dump_json()),
        ).fetchall()
        return [parsed(Trial, body) for run, body in rows if run == rows[0][0]]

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
        return parsed(Trial, row[0]) if row else None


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
        """Return the recent steps for this machine, model family and goal, the newest first."""
        query = "SELECT body FROM steps WHERE family = ? ORDER BY id DESC LIMIT ?"
        rows = self._database.execute(query, (self.family, _REMEMBERED_STEPS))
        return [parsed(Step, body) for (body,) in rows]

    def interrupted_trials(self) -> list[Trial]:
        """Return the trials of this study's interrupted tunes since its last finished one."""
        rows = self._database.execute(
            """SELECT body FROM runs JOIN trials ON run = runs.id
            WHERE study = :study AND kind IN ('tune', :other) AND runs.id != :id AND runs.id > (
                SELECT coalesce(max(id), 0) FROM runs
                WHERE study = :study AND kind IN ('tune', :other) AND result IS NOT NULL)
            ORDER BY trials.id""",
            {"study": self.study, "id": self.id, "other": UNAPPROVED_TUNE},
        )
        return [parsed(Trial, body) for (body,) in rows]

    def earlier_result(self) -> str | None:
        """Return the result of the last finished run with the same study and request."""
        row = self._database.execute(
            """SELECT result FROM runs WHERE study = ? AND request = ? AND result IS NOT NULL
            ORDER BY id DESC""",
            (self.study, self.request),
        ).fetchone()
        return str(row[0]) if row else None

    def replace_subject(self, subject: Subject) -> None:
        query = "UPDATE runs SET subject = ? WHERE id = ?"
        self._database.execute(query, (subject.model_dump_json(), self.id))

    @property
    def has_saved(self) -> bool:
        query = "SELECT 1 FROM setups WHERE run = ?"
        return self._database.execute(query, (self.id,)).fetchone() is not None

    def finish(self, result: Record, saved: Saved | None = None, undoes: int | None = None) -> None:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            if saved:
                subject, body = saved.subject, saved.model_dump_json()
                key = (
                    subject.model_digest,
                    subject.context,
                    subject.workload,
                    subject.power_source,
                )
                self._database.execute(
                    "INSERT INTO setups VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (self.id, *key, body, checksum(body), undoes),
                )
            self._database.execute(
                "UPDATE runs SET result = ? WHERE id = ?", (result.model_dump_json(), self.id)
            )


def _checked(body: str, expected: str) -> Saved:
    if checksum(body) != expected:
        raise sqlite3.DatabaseError("a saved setup fails its integrity check")
    return parsed(Saved, body)


@contextlib.contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    with open_database(folder) as database:
        yield Store(database)
