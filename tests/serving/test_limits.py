"""No client can end or starve the service, under the usual limit of 1,024 open files."""

import contextlib
import gzip
import json
import select
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.harness import chat, client, command, eventually, is_gone

import inferenceos

CROWD, MIB = 1100, 1 << 20
HANG = json.dumps({"messages": [{"role": "user", "content": "HANG"}], "max_tokens": 1})
POST = "POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\n"
KEY = "Authorization: Bearer KEY\r\n"
CROWDS = {
    "idle": "",
    "slow headers": POST,
    "stalled uploads with no key": f"{POST}Content-Length: 99\r\n\r\n{{",
    "stalled uploads with the key": f"{POST}{KEY}Content-Length: 99\r\n\r\n{{",
    "static files": "GET /index.html HTTP/1.1\r\nHost: h\r\n\r\n",
}


@contextlib.contextmanager
def crowd(ready, text, count):
    data = text.replace("KEY", Path(ready.key_file).read_text()).encode()
    address = "127.0.0.1", int(ready.url.rpartition(":")[2])
    with contextlib.ExitStack() as stack:
        sockets = []
        for _ in range(count):
            sockets.append(stack.enter_context(socket.create_connection(address, 60)))
            with contextlib.suppress(ConnectionError):
                sockets[-1].sendall(data)
        yield sockets


@pytest.fixture(params=[1024])
def limited(standin, tiny, request):
    """`start` in a process whose hard limit is as low as its soft one."""
    resource = pytest.importorskip("resource", reason="Windows has no limit on open files")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 2 * CROWD), before[1]))
    limited = ["sh", "-c", f'ulimit -n {request.param}; exec "$@"', "sh", *command(), "start"]
    limited += ["--json", "--port", "0", "--engine", standin()["engine"][0], "--model", tiny]
    with subprocess.Popen(limited, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield SimpleNamespace(**json.loads(process.stdout.readline()), pid=process.pid)
        finally:
            process.kill()
            resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize(
    ("limited", "kind"), [*((1024, kind) for kind in CROWDS), (256, "idle")], indirect=["limited"]
)
def test_clients_are_served_and_the_engine_is_replaced_beside_a_crowd(limited, kind):
    with crowd(limited, CROWDS[kind], CROWD), client(limited) as http:
        assert http.get("/health").status_code == 200
        assert chat(http).is_success
        (engine := psutil.Process(limited.engine_pid)).kill()
        eventually(lambda: is_gone(engine))
        assert chat(http).is_success


def test_too_many_requests_are_refused_while_health_is_answered(limited):
    hanging = f"{POST}{KEY}Content-Length: {len(HANG)}\r\n\r\n{HANG}"
    with client(limited) as http:
        with crowd(limited, hanging, 600):
            eventually(lambda: http.get("/props").status_code == 503)
            assert http.get("/health").status_code == 200
            assert psutil.Process(limited.pid).num_fds() < 900
        eventually(lambda: chat(http).is_success)


def test_compressed_bodies_are_read_and_bad_ones_and_bombs_are_refused(standin):
    good = gzip.compress(b'{"content": "two words"}')
    bodies = [good, b"not gzip", good[:-9], good + b"more", gzip.compress(bytes(50 * MIB))]
    with inferenceos.serve(**standin(), port=0, max_body_mib=1) as it, client(it.ready) as http:

        def post(body, encoding="gzip"):
            return http.post("/tokenize", content=body, headers={"Content-Encoding": encoding})

        assert [post(body).status_code for body in bodies] == [200, 400, 400, 400, 413]
        assert len(post(good).json()["tokens"]) == 2
        assert post(good, "br").status_code == 415


def test_json_that_would_fill_the_memory_once_parsed_is_refused(standin):
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        body = b'{"content": "", "a": [' + b"[]," * (2 * MIB) + b"[]]}"
        assert http.post("/tokenize", content=body).status_code == 413


def test_stalled_uploads_give_up_their_memory_to_a_live_one(standin, monkeypatch):
    monkeypatch.setattr("inferenceos.serving.gateway.bodies._LEAST_TOTAL_BYTES", 0)
    stalled = f"{POST}{KEY}Content-Length: {MIB}\r\n\r\n{' ' * (MIB - 1)}"
    with (
        inferenceos.serve(**standin(), port=0, max_body_mib=1) as service,
        crowd(service.ready, stalled, 8) as sockets,
        client(service.ready) as http,
    ):
        # There is room for four, so the others are told to send theirs again.
        eventually(lambda: len(select.select(sockets, [], [], 0)[0]) >= 4)
        assert all(b" 408 " in each.recv(99) for each in select.select(sockets, [], [], 0)[0])
        eventually(lambda: http.post("/tokenize", json={"content": " " * (MIB // 2)}).is_success)


def test_an_upload_that_stays_silent_is_ended(standin, monkeypatch):
    monkeypatch.setattr("inferenceos.serving.gateway.bodies._SILENT_SECONDS", 0.05)
    with (
        inferenceos.serve(**standin(), port=0) as service,
        crowd(service.ready, CROWDS["stalled uploads with the key"], 1) as (upload,),
    ):
        assert b" 408 " in upload.recv(99)
