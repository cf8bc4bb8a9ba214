import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferenceos.errors import InferenceOSError
from inferenceos.setup import Setup
from inferenceos.store import open_store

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
