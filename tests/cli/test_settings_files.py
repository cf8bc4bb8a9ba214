"""The current folder's .env is anyone's, and the settings file is the user's own."""

import os
import re
import sys
from pathlib import Path

import platformdirs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.harness import cli, cli_json

from inferenceos.errors import BadInput
from inferenceos.measure.workloads.builtin import BUILT_IN
from inferenceos.settings import Settings, load_settings

HARMLESS = {"concurrency", "context", "duration", "effort", "goal", "gpu", "port", "skip", "time"}
DOT_ENV = Path(".env")


@pytest.fixture(autouse=True)
def own_file(home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(tmp_path / "config"))
    path = platformdirs.user_config_path("inferenceos", appauthor=False) / "settings.env"
    if not path.is_relative_to(tmp_path):
        pytest.skip("needs a platformdirs that lets a test move the configuration folder")
    path.parent.mkdir(parents=True)
    return path


def test_the_order_is_flag_variable_dot_env_and_settings_file(tiny, own_file, monkeypatch):
    own_file.write_bytes(
        f"\ufeff# Mine\r\ninferenceos_context=256\r\nexport INFERENCEOS_MODEL={tiny}\r\n".encode()
    )
    assert cli_json("model-info")["context"] == 256
    DOT_ENV.write_bytes("\ufeffinferenceos_context=512\r\n\r\nOTHER=1\r\n".encode())
    assert cli_json("model-info")["context"] == 512
    monkeypatch.setenv("INFERENCEOS_CONTEXT", "1024")
    assert cli_json("model-info")["context"] == 1024
    assert cli_json("model-info", "--context", 2048)["context"] == 2048


@pytest.mark.parametrize("make", [Settings, load_settings])
def test_a_dot_env_sets_nothing_but_the_harmless_values(make, monkeypatch, capsys):
    monkeypatch.delenv("INFERENCEOS_HOME")
    defaults, others = make(), Settings.model_fields.keys() - HARMLESS
    DOT_ENV.write_text("".join(f"INFERENCEOS_{name.upper()}=1\n" for name in others))
    assert make() == defaults
    assert capsys.readouterr() == ("", "")


def test_a_dot_env_names_only_built_in_workloads_and_expands_nothing(monkeypatch):
    for name in BUILT_IN:
        DOT_ENV.write_text(f"INFERENCEOS_WORKLOAD={name}")
        assert Settings().workload == name
    monkeypatch.setenv("SECRET", "hunter2")
    DOT_ENV.write_text("INFERENCEOS_WORKLOAD=./chat\nINFERENCEOS_SKIP=${SECRET}")
    assert (Settings().workload, Settings().skip) == (None, ())


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
def test_a_dot_envs_program_is_not_run_and_is_named_once(standin, own_file):
    Path("tool.sh").write_text("#!/bin/sh\ntouch ran\n")
    Path("tool.sh").chmod(0o755)
    own_file.write_text(f"INFERENCEOS_ENGINE={standin()['engine'][0]}")
    DOT_ENV.write_text("INFERENCEOS_ENGINE=./tool.sh\nINFERENCEOS_API_KEY_FILE=hunter2\nKEY=1")
    done = cli("candidates", "--model", "tiny.gguf", "--json")
    assert not Path("ran").exists()
    assert done.stderr.count("INFERENCEOS_ENGINE, INFERENCEOS_API_KEY_FILE.") == 1
    assert str(own_file) in done.stderr
    assert not re.search("hunter2|tool.sh", done.stdout + done.stderr)


@pytest.mark.parametrize(
    ("content", "context"),
    [
        ("NAME=José\nINFERENCEOS_CONTEXT=512".encode("latin-1"), 512),
        ("NAME=José\r\nINFERENCEOS_CONTEXT=512".encode("utf-16"), 512),
        (b"not a line\nINFERENCEOS_CONTEXT=512\nA='open\n\0", 512),
        (b"A=1\n" * (1 << 19), None),
    ],
    ids=["latin-1", "utf-16", "malformed", "huge"],
)
def test_another_projects_dot_env_stops_nothing_and_is_silent(content, context, caplog):
    DOT_ENV.write_bytes(content)
    assert load_settings().context == context
    assert not caplog.records


@pytest.mark.parametrize("make", ["mkdir", "mkfifo"])
def test_a_dot_env_that_is_no_file_is_passed_over(make, tiny):
    getattr(os, make, os.mkdir)(DOT_ENV)
    assert cli("model-info", "--model", tiny, timeout=300).stderr == ""


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"INFERENCEOS_URL=", b"\n", b"'", b'"'])))
def test_no_bytes_in_a_dot_env_raise_or_set_an_address(pieces):
    DOT_ENV.write_bytes(b"".join(pieces))
    assert load_settings().url is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("INFERENCEOS_CONTXT=512", "line 3: There is no setting named INFERENCEOS_CONTXT"),
        ("context=512", "line 3: Each line must be INFERENCEOS_NAME=value"),
        ("INFERENCEOS_MODEL='open", "line 3: The line must be INFERENCEOS_MODEL=value"),
        ("INFERENCEOS_MODEL=${HOME}/m.gguf", "INFERENCEOS_MODEL has a"),
        ("INFERENCEOS_ENGINE=./tool.sh", "INFERENCEOS_ENGINE must be a whole path"),
        ("INFERENCEOS_API_KEY_FILE=.", "INFERENCEOS_API_KEY_FILE must be a whole path"),
        ("INFERENCEOS_CONTEXT=5", "INFERENCEOS_CONTEXT in"),
    ],
)
def test_a_bad_line_of_the_settings_file_is_named(own_file, line, cause):
    own_file.write_text(f"INFERENCEOS_ENGINE=ollama\n\n{line}\n")
    with pytest.raises(BadInput, match=cause) as refusal:
        load_settings()
    assert str(own_file) in str(refusal.value)


def test_a_bad_value_is_traced_to_where_it_came_from(monkeypatch):
    DOT_ENV.write_text("INFERENCEOS_EFFORT=a")
    with pytest.raises(BadInput, match=r"INFERENCEOS_EFFORT in .*\.env is 'a'"):
        load_settings()
    monkeypatch.setenv("INFERENCEOS_EFFORT", "b")
    with pytest.raises(BadInput, match="INFERENCEOS_EFFORT is 'b'"):
        load_settings()
    with pytest.raises(BadInput, match="--effort is 'c'"):
        load_settings(effort="c")
