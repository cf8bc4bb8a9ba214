"""Reads the history from the store: saved setups, the changes that were tried, and events."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from inferenceos.models.model import label_of
from inferenceos.record import Record
from inferenceos.setup import Value
from inferenceos.store.migrations import open_database, parsed
from inferenceos.store.step import Step
from inferenceos.store.store import Saved

_LISTED_EVENTS, _LISTED_SETUPS, _RECENT_STEPS = 20, 100, 2000


class Lesson(Record):
    """The combined results of trying one change on one model."""

    model: str
    changes: dict[str, Value | None]
    tries: int
    measured: float | None
    """The geometric mean of its gains in searches."""
    verdict: str
    """The verdict of the latest try."""


class Change(Record):
    at: str
    model: str
    context: int
    workload: str
    settings: dict[str, Value]
    speedup: float | None
    state: str


class Event(Record):
    at: str
    kind: str
    detail: dict[str, Any]


class EventDetail(Record):
    """Any JSON object."""

    model_config = ConfigDict(extra="allow")


class Knowledge(Record):
    setups: tuple[Change, ...] = ()
    lessons: tuple[Lesson, ...] = ()
    events: tuple[Event, ...] = ()


def knowledge(data_dir: Path, digest: str | None) -> Knowledge:
    """List the history of all models, or only of the weights with that digest."""
    with open_database(data_dir) as database:
        lessons = sorted(_lessons(database, digest), key=lambda each: -(each.measured or 0))
        events = database.execute(f"SELECT * FROM events ORDER BY id DESC LIMIT {_LISTED_EVENTS}")
        return Knowledge(
            setups=tuple(_changes(database, digest)),
            lessons=tuple(lessons),
            events=tuple(
                Event(at=at, kind=kind, detail=parsed(EventDetail, body).model_dump())
                for _, at, kind, body in events
            ),
        )


def _changes(database: sqlite3.Connection, digest: str | None) -> Iterator[Change]:
    rows = database.execute(
        f"""SELECT id, undoes, body, model_digest, context, workload, power_source FROM setups
        WHERE model_digest = coalesce(?, model_digest) ORDER BY id DESC LIMIT {_LISTED_SETUPS}""",
        (digest,),
    )
    newer_keys, undone = set(), set()
    for setup_id, undoes, body, *key in rows:
        saved = parsed(Saved, body).model_dump(mode="json")
        if setup_id in undone:
            state = "rolled back"
        else:
            state = "replaced" if tuple(key) in newer_keys else "in use"
        newer_keys.add(tuple(key))
        undone.add(undoes)
        yield Change(
            at=saved["saved_at"],
            model=label_of(saved["subject"]["model_path"], saved["subject"].get("manifest")),
            context=key[1],
            workload=key[2],
            settings=saved["setup"]["settings"],
            speedup=saved["speedup"] and saved["speedup"]["estimate"],
            state=f"restored, {state}" if undoes else state,
        )


def _lessons(database: sqlite3.Connection, digest: str | None) -> Iterator[Lesson]:
    rows = database.execute(
        f"""SELECT json_extract(subject, '$.model_path'), json_extract(subject, '$.manifest'), body
        FROM steps JOIN runs ON run = runs.id
        WHERE model_digest = coalesce(?, model_digest)
        ORDER BY steps.id DESC LIMIT {_RECENT_STEPS}""",
        (digest,),
    )
    grouped = defaultdict(list)
    for path, manifest, body in rows:
        step = parsed(Step, body).model_dump()
        grouped[label_of(path, manifest), str(step["changes"])].append(step)
    for (label, _), steps in grouped.items():
        gains = [step["measured"] for step in steps if step["measured"]]
        yield Lesson(
            model=label,
            changes=steps[0]["changes"],
            tries=len(steps),
            measured=math.exp(sum(map(math.log, gains)) / len(gains)) if gains else None,
            verdict=steps[0]["verdict"],
        )
