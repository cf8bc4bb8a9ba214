import gzip
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import cli

from inferenceos.errors import InferenceOSError
from inferenceos.setup import Setup
from inferenceos.store import Step, open_store
from inferenceos.store.tune_result import TuneResult
from inferenceos.workflows.health import health

values = st.dictionaries(st.sampled_from("abcd"), st.booleans() | st.integers() | st.text())


@given(values, values)
def test_a_setup_round_trips_and_its_changes_undo_exactly(one, other):
    before, after = (Setup(engine="e", context=512).changed(each) for each in (one, other))
    assert repr(Setup.model_validate_json(before.model_dump_json())) == repr(before)
    assert after.changed(before.changes_from(after)) == before


def test_a_newer_or_damaged_store_is_reported_and_left_untouched(tmp_path):
    path = tmp_path / "store.sqlite3"
    with sqlite3.connect(path) as database:
        database.execute("PRAGMA user_version = 99")
    for content, cause in (
        (path.read_bytes(), "newer"),
        (b"not a database" * 99, "cannot be used"),
    ):
        path.write_bytes(content)
        with pytest.raises(InferenceOSError, match=cause), open_store(tmp_path):
            pass
        assert path.read_bytes() == content


@pytest.fixture
def version_1(home):
    """A store that release 0.1.0 wrote, in a tune of the stand-in."""
    home.mkdir()
    packed = Path(__file__).parents[1] / "fixtures/store-1.sqlite3.gz"
    (path := home / "store.sqlite3").write_bytes(gzip.decompress(packed.read_bytes()))
    return path


def test_a_released_store_opens_whole(version_1, home):
    before = health(home)
    with open_store(home) as store:
        saved = store.saved(None, None, None, "mains")
        assert store.last_change(saved.subject).saved.prior.settings == ()
        assert store.baseline_trials(saved.subject.model_digest, saved.setup)
        assert TuneResult.model_validate_json(store.last_search(saved.subject)[1]).saved
    assert (before.version, health(home).version, health(home).rows) == (1, 3, before.rows)


def test_health_finds_an_altered_setup_and_writes_nothing(version_1):
    version_1.write_bytes(
        altered := version_1.read_bytes().replace(b'"saved_at":"2', b'"saved_at":"1')
    )
    assert "fails its check" in cli("knowledge", "--health", status=1).stdout
    assert version_1.read_bytes() == altered


def test_a_damaged_store_is_not_migrated(version_1, home):
    version_1.write_bytes(damaged := version_1.read_bytes()[:-8192] + bytes(8192))
    with pytest.raises(InferenceOSError, match="left as it is"), open_store(home):
        pass
    assert version_1.read_bytes() == damaged


@pytest.mark.parametrize(
    ("table", "column", "command"),
    [("runs", "subject", "export"), ("trials", "body", "report"), ("steps", "body", "knowledge")],
)
def test_a_row_that_does_not_parse_is_damage_and_no_traceback(version_1, table, column, command):
    with sqlite3.connect(version_1) as database:
        database.execute(f"UPDATE {table} SET {column} = '{{}}'")
    assert "does not parse" in cli("knowledge", "--health", status=1).stdout
    assert "does not parse" in cli(command, status=1).stderr


def test_a_write_that_was_killed_is_no_damage(version_1, home):
    killed_write = f"""
import os, sqlite3
database = sqlite3.connect({str(version_1)!r})
database.execute("PRAGMA cache_size = 1")
database.execute("UPDATE trials SET body = zeroblob(99999)")
os._exit(0)"""
    rows = health(home).rows
    subprocess.run([sys.executable, "-c", killed_write], check=True)
    files = {path: path.read_bytes() for path in home.iterdir()}
    assert len(files) == 2
    assert (health(home).healthy, health(home).rows) == (True, rows)
    assert {path: path.read_bytes() for path in home.iterdir()} == files


@pytest.mark.parametrize(
    ("verdict", "outcome"),
    [("kept", "kept"), ("slows long", "slows a class"), ("The engine hung.", "failed")],
)
def test_a_step_from_an_earlier_release_gets_its_outcome(verdict, outcome):
    step = Step.model_validate({"changes": {}, "why": "", "verdict": verdict})
    assert (step.outcome, step.detail) == (outcome, verdict)
    assert step.model_dump()["verdict"] == verdict
