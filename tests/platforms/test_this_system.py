"""What must work on each of the three systems. It needs no engine and no network."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.harness import chat, cli, cli_json, client, eventually, is_gone, running

from inferenceos.machine import host
from inferenceos.machine.usage import watching


@pytest.fixture(autouse=True)
def awkward_surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERENCEOS_HOME", str(tmp_path / "caf\u00e9 \u6a21\u578b"))
    monkeypatch.setenv("PYTHONIOENCODING", "cp437")


def test_the_machine_is_described():
    result = cli_json("profile")
    machine = result["machine"]
    assert machine["system"] == {"win32": "windows"}.get(sys.platform, sys.platform)
    assert {"AVX2", "NEON"} & set(machine["cpu_features"])
    assert sorted(cpu for core in machine["cores"] for cpu in core["cpus"]) == [
        *range(os.cpu_count())
    ]
    assert 0 < result["available_memory_bytes"] <= machine["memory_bytes"]
    assert sys.platform != "win32" or result["counters"]["cpu"] in range(101)


def test_a_process_is_watched_and_what_is_missing_is_unknown():
    with watching(psutil.Process()) as usage:
        used = usage()
    assert used.peak_memory_bytes >= used.final_memory_bytes > 0
    assert used.gpu_spilled_bytes is None


def test_a_name_that_the_console_cannot_show_is_no_error(tiny):
    model = tiny.rename(tiny.with_name("\u6a21\u578b.gguf"))
    assert "\\u6a21" in cli("model-info", "--model", model).stdout.replace("\n", "").replace(
        " ", ""
    )
    assert cli_json("catalog check")["profiles"]


def test_tune_then_start_then_a_hard_kill(standin, tiny):
    engine = standin({"token_ms": 2}, {"when": "--flash-attn off", "token_ms": 0.5})["engine"][0]
    given = ["--engine", engine, "--model", tiny, "--workload", "chat"]
    assert cli_json("tune", *given, "--effort", "quick", "--yes")["saved"]
    assert "--flash-attn" in cli("export").stdout
    with running("start", "--json", "--port", 0) as process:
        ready = SimpleNamespace(**json.loads(process.stdout.readline()))
        assert ready.tuned
        assert host.is_private(Path(ready.key_file))
        with client(ready) as http:
            assert chat(http).is_success
            (first := psutil.Process(ready.engine_pid)).kill()
            eventually(lambda: cli_json("knowledge")["events"][0]["detail"]["old_engine"])
            assert chat(http).is_success
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        eventually(lambda: all(map(is_gone, [first, *children])))
    assert cli_json("rollback", "--yes")["rolled_back"]
