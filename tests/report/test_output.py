"""No command costs the user a file that they did not ask to replace."""

import os
import stat
import sys
from pathlib import Path

import pytest
from support.harness import cli, cli_json, save

import inferenceos
from inferenceos import atomic
from inferenceos.errors import BadInput

THEIRS = "models:\n  other: {}\n"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs modes and symbolic links")


@pytest.mark.parametrize(
    "command", ["export", "report", "optimize", "catalog migrate old.json --defaults none.json"]
)
def test_an_existing_file_is_refused_before_any_work(command):
    Path("theirs").write_text(THEIRS + "# inferenceos-deployment")
    said = cli(*command.split(), "--output", "theirs", "--json", status=2, env=_offline()).stderr
    assert "exists" in said
    assert "--force" in said
    assert Path("theirs").read_text().startswith(THEIRS)


def _offline():
    """If the refusal were missing, the command must fail at once and download nothing."""
    return {**os.environ, "INFERENCEOS_MODEL": "none.gguf", "INFERENCEOS_ENGINE": "./none"}


@posix
def test_force_follows_a_link_and_keeps_the_mode(standin):
    save(standin(), {"threads": 1})
    (real := Path("real.yaml")).write_text(THEIRS)
    real.chmod(0o640)
    (link := Path("config.yaml")).symlink_to(real)
    cli("export", "--format", "llama-swap", "--output", link, "--force")
    assert link.is_symlink()
    assert "--threads 1" in real.read_text()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_force_replaces_no_model_and_no_folder(tiny, tmp_path):
    for target in (tiny, tmp_path):
        with pytest.raises(BadInput, match="not a text file"):
            atomic.write_output(target, "text", force=True)
        with pytest.raises(BadInput, match="not a text file"):
            atomic.check_output(target, force=True)


def test_a_file_that_appears_during_the_write_is_kept(tmp_path, monkeypatch):
    target = tmp_path / "out" / "config.yaml"
    monkeypatch.setattr(os, "fsync", lambda _: target.write_text(THEIRS))
    with pytest.raises(BadInput, match="exists"):
        atomic.write_output(target, "ours")
    assert [path.read_text() for path in target.parent.iterdir()] == [THEIRS]


@posix
def test_a_device_is_written_to_without_force(standin):
    save(standin(), {"threads": 1})
    assert "--threads 1" in cli("export", "--output", "/dev/stdout").stdout


def test_the_default_report_takes_a_free_name(standin):
    inferenceos.tune(**standin(), effort="quick", time=0.1)
    (usual := Path("inferenceos-report.html")).write_text(THEIRS)
    assert Path(cli_json("report")["path"]).name == "inferenceos-report-2.html"
    assert usual.read_text() == THEIRS
    cli("report", "--force")
    assert usual.read_text().startswith("<!doctype html>")
