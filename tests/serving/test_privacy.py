"""No text of a request or a key is kept by way of an engine's output, an error or a traceback."""

import json
import logging
import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.harness import chat, client, eventually, running

import inferenceos
from inferenceos.engines.llamacpp.log import cause_of_exit
from inferenceos.engines.process import supervised
from inferenceos.errors import EngineFailure

MARKER = "pomegranate"


def test_no_marker_reaches_the_home_or_the_screen(engine, starter, home):
    options = ("--engine", engine.program, "--model", starter.path, "--context", 256)
    with running("start", "--json", "--port", 0, *options) as process:
        ready = SimpleNamespace(**json.loads(process.stdout.readline()))
        key = Path(ready.key_file).read_text()
        with client(ready) as http:
            half_an_emoji = {"messages": [{"role": "user", "content": f"{MARKER} \ud83d"}]}
            for body in (json.dumps(half_an_emoji), f'{{"{MARKER}', f'{{"grammar": "{MARKER}"}}'):
                assert http.post("/v1/chat/completions", content=body).is_error
            for bad in (f"Authorization: Bearer {key}\r\r\n", f"{MARKER}\0: x\r\n"):
                with socket.create_connection(("127.0.0.1", http.base_url.port)) as raw:
                    raw.sendall(f"GET /props HTTP/1.1\r\nHost: h\r\n{bad}\r\n".encode())
                    assert b" 400 " in raw.recv(99)
            (lost := psutil.Process(ready.engine_pid)).kill()
            eventually(lambda: not lost.is_running())
            assert chat(http, tokens=1).is_success
        process.terminate()
        screen = "".join(process.communicate())
    kept = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"The engine exited" in kept
    for secret in (MARKER, key):
        assert secret.encode() not in kept
        assert secret not in screen


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        (f"error: n_batch = 1 {MARKER}", "it gave no cause that we recognise."),
        (f"CUDA error: out of memory {MARKER}", "it ran out of memory."),
        (f"CUDA error: {MARKER}", "a GPU reported an error."),
        (f"ggml.c:1: GGML_ASSERT({MARKER}) failed", "an assertion failed."),
    ],
)
def test_what_a_ready_engine_writes_is_neither_quoted_nor_part_of_its_load_log(
    said, cause, tmp_path
):
    script = "import os, sys\nprint('loaded', flush=True)\nwhile not os.path.exists('go'): pass\n"
    with supervised([sys.executable, "-c", f"{script}sys.exit({said!r})"], os.environ) as child:
        eventually(lambda: child.output)
        child.end_load_log()
        (tmp_path / "go").touch()
        status = child.wait(None)
        eventually(lambda: child.later_lines)
        assert (cause_of_exit(child, status), child.output) == (cause, "loaded")


def fail(*_):
    raise ValueError(MARKER)


def test_a_fault_in_the_gateway_is_logged_by_its_type_and_place(standin, monkeypatch, caplog):
    monkeypatch.setattr("inferenceos.engines.llamacpp.server.LlamaServer.admit", fail)
    monkeypatch.setattr(logging.getLogger("inferenceos"), "handlers", [caplog.handler])
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        assert chat(http).status_code == 500
    assert "ValueError at serving/gateway/proxy.py:" in caplog.text
    assert MARKER not in caplog.text


def test_a_fault_in_the_keeper_is_recorded_by_its_type_and_place(standin, monkeypatch, home):
    monkeypatch.setattr("inferenceos.serving.liveness.Liveness.loss", fail)
    with (
        inferenceos.serve(**standin(), port=0) as service,
        pytest.raises(EngineFailure, match=r"ValueError at serving/supervisor\.py:"),
    ):
        service.wait()
    assert not any(MARKER.encode() in p.read_bytes() for p in home.rglob("*") if p.is_file())
