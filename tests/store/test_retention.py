import logging
from pathlib import Path

import pytest

from inferenceos.dialogue import Dialogue
from inferenceos.log import start_log
from inferenceos.record import Report
from inferenceos.settings import load_settings
from inferenceos.store.reports import clean_reports, write_report


@pytest.fixture
def reports(home):
    (folder := home / "reports").mkdir(parents=True)
    paths = [folder / f"2999010{n}T000000.000000Z-tune.json" for n in range(1, 10)]
    for path in paths:
        path.write_bytes(bytes(1 << 18))
    return paths


@pytest.mark.parametrize(
    ("limits", "gone"),
    [
        ({}, 0),
        ({"max_reports": 4}, 5),
        ({"max_reports_mib": 1.75}, 2),
        ({"max_reports_mib": 0.01}, 4),
        ({"free_disk_mib": 1e12}, 4),
        ({"free_disk_mib": 1e12, "max_reports": 2}, 7),
        ({"free_disk_mib": 1e12, "max_removals": 2}, 2),
        ({"max_reports": 1, "retention": False}, 0),
    ],
)
def test_the_oldest_reports_go_past_each_limit(reports, limits, gone):
    assert (
        clean_reports(load_settings(**{"free_disk_mib": 0, **limits}).report_policy)
        == reports[:gone]
    )


def test_a_report_gives_way_only_to_one_that_was_written(reports, home):
    full = load_settings(max_reports=1, free_disk_mib=1e12).report_policy
    assert write_report("tune", Report(), full, Dialogue()).report is None
    assert list(home.glob("reports/*")) == reports[-1:]
    written = write_report(
        "tune", Report(), load_settings(max_reports=1, free_disk_mib=0).report_policy, Dialogue()
    )
    assert list(home.glob("reports/*")) == [Path(written.report)]


def test_nothing_behind_a_link_is_removed(reports, home):
    reports[0].unlink()
    reports[0].symlink_to(reports[-1])
    assert reports[0] not in clean_reports(load_settings(max_reports=2).report_policy)
    (home / "reports").rename(home / "elsewhere")
    (home / "reports").symlink_to(home / "elsewhere")
    assert clean_reports(load_settings(max_reports=1).report_policy) == []


def test_the_log_rotates_and_falls_back_to_standard_error(home, tmp_path, capsys):
    start_log(home, max_mib=0.001, backups=3)
    for _ in range(100):
        logging.getLogger("inferenceos").info("a\n\x1b[2J" * 10)
    assert len(list(home.glob("logs/*"))) == 4
    assert b"\x1b" not in (home / "logs/inferenceos.log").read_bytes()
    (tmp_path / "file").touch()
    start_log(tmp_path / "file", max_mib=1, backups=3)
    logging.getLogger("inferenceos").info("still heard")
    assert "still heard" in capsys.readouterr().err
