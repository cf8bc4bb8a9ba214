import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import cli, cli_json


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "inferenceos", "--help"],
        capture_output=True,
        text=True,
    )
    assert "tune" in done.stdout
    assert not {"pydantic", "numpy", "httpx"} & {
        line.split()[-1] for line in done.stderr.splitlines()
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tnue", "tnue"),
        ("tune --effort heroic", "--effort is 'heroic'"),
        ("tune --time 99999", "3600"),
        ("tune --context -5", "--context"),
        ("tune --skip nonsense", "The cards are"),
        ("tune --workload nowhere.jsonl", "no file"),
        ("experiment --set threads", "NAME=VALUE"),
        ("experiment --set context=512", "no card named"),
        ("model-info --model tiny.gguf --kv-type q3", "not a cache type"),
    ],
)
def test_bad_input_is_exit_2_with_one_json_document(tiny, arguments, cause):
    done = cli(*arguments.split(), "--json", status=2)
    assert cause in done.stderr
    assert cause in json.loads(done.stdout)["error"]


def test_profile_measures_the_machine_and_asks_the_engine(engine):
    result = cli_json("profile", "--engine", engine.program)
    assert 1e8 < result["memory_bandwidth_bytes_per_second"] < 5e12
    assert result["engines"][0]["cpu_features"]
    assert json.loads(Path(result["report"]).read_text()) == result
    assert "GB/s (measured)" in cli("profile").stdout


def test_candidates_load_nothing_and_put_the_largest_gain_first(standin):
    options = standin()
    given = ["--engine", options["engine"][0], "--model", options["model"], "--", "-t", "500"]
    result = cli_json("candidates", *given)
    assert result["candidates"][0]["card"] == "threads"
    assert result["skipped"]["ngram"] == "this build has no --spec-type"
    assert not Path(options["engine"][0]).with_suffix(".requests").exists()
    assert "Skipped" in cli("candidates", *given).stdout


def test_each_result_can_be_shown(standin):
    options = standin({"when": "--threads 1", "token_ms": 0.2})
    given = ["--engine", options["engine"][0], "--model", options["model"], "--workload", "chat"]
    assert "chat-warm" in cli("baseline", *given).stdout
    assert "Improved" in cli("experiment", "--set", "threads=1", *given).stdout
    assert "Hard cap" in cli("optimization-policy", "--effort", "quick").stdout


def test_the_python_example_runs(standin, tiny, monkeypatch):
    for name, value in {
        "ENGINE": standin()["engine"][0],
        "WORKLOAD": "chat",
        "TIME": "0.1",
    }.items():
        monkeypatch.setenv(f"INFERENCEOS_{name}", value)
    example = Path(__file__).parents[2] / "examples/from_python.py"
    said = subprocess.run(
        [sys.executable, example, tiny], capture_output=True, text=True, check=True
    )
    assert "Paris" in said.stdout


def test_help_is_grouped_and_completion_knows_the_commands():
    said = cli("--help").stdout
    assert said.index("Everyday") < said.index("diagnose") < said.index("Single steps")
    assert "\x1b" not in said
    assert "deep-diagnose" in cli("completion", "bash").stdout


def test_only_an_engine_that_we_installed_can_be_removed(home):
    (folder := home / "cache/engines/old").mkdir(parents=True)
    assert "It installed: old" in cli("engine", "remove", "..", status=2).stderr
    cli("engine", "remove", "old")
    assert list(folder.parent.iterdir()) == []


def test_a_yes_typed_before_an_unannounced_question_is_no_answer():
    ours, theirs = os.openpty()
    os.write(ours, b"y\n")
    ask = "from inferenceos.cli.terminal import Terminal; print(Terminal(True).ask('Go?', {}))"
    terminal = {"stdin": theirs, "stderr": theirs, "text": True}
    assert subprocess.check_output([sys.executable, "-c", ask.format(0.2)], **terminal) == "False\n"
    os.write(ours, b"maybe\nY\n")
    assert subprocess.check_output([sys.executable, "-c", ask.format(None)], **terminal) == "True\n"
