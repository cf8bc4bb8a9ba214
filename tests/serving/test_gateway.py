import json
import socket
import stat
import time

import httpx
import openai
import psutil
import pytest
from support.harness import chat, client, eventually

import inferenceos
from inferenceos.measure.workload_file import load_workload


@pytest.fixture
def real(engine, starter):
    with inferenceos.serve(engine=[engine.program], model=starter.path, context=512, port=0) as it:
        yield it


def test_the_engines_api_passes_and_only_health_and_static_files_need_no_key(real):
    bare = httpx.Client(base_url=real.ready.url, trust_env=False)
    with client(real.ready) as http, bare:
        assert http.post("/tokenize", json={"content": "Hello"}).json()["tokens"]
        assert http.get("/nowhere").status_code == 404
        assert bare.get("/health").json() == {"status": "ok"}
        assert bare.get("/").status_code == http.get("/").status_code != 401
        assert bare.options("/v1/chat/completions").status_code == 200
        for path in ("/props", "/v1/models", "/slots", "/props?x=.js", "/_inferenceos/status"):
            assert bare.get(path).status_code == 401
        assert http.post("/_inferenceos/status", json={}).status_code == 401


def test_a_client_that_leaves_cancels_its_generation(real):
    body = {"prompt": "Once", "n_predict": 480, "ignore_eos": True}
    with client(real.ready) as http:
        with http.stream("POST", "/completion", json={**body, "stream": True}) as answer:
            next(answer.iter_lines())
        eventually(lambda: not any(slot["is_processing"] for slot in http.get("/slots").json()))
        written = [slot.get("next_token") or [{}] for slot in http.get("/slots").json()]
    assert max(each[0].get("n_decoded", 0) for each in written) < 200


def test_a_stream_that_is_cut_ends_with_an_error(real):
    with client(real.ready) as http:
        key = http.headers["Authorization"].split()[1]
    stream = openai.OpenAI(base_url=f"{real.ready.url}/v1", api_key=key).completions.create(
        model="m", prompt="Once", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    psutil.Process(real.ready.engine_pid).kill()
    with pytest.raises(openai.APIError, match="engine was lost"):
        list(stream)


@pytest.mark.parametrize("name", ["n_ctx", "num_gpu", "keep_alive", "Options", "\u212aeep_alive"])
def test_a_request_cannot_override_resources(standin, name):
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        assert chat(http, **{name: None}).status_code == 400


def test_a_large_or_deep_body_is_refused_without_being_read(standin):
    with inferenceos.serve(**standin(), port=0, max_body_mib=1) as service:
        with client(service.ready) as http:
            assert http.post("/tokenize", content=b'{"a":' * 100_000).status_code == 400
            assert http.post("/tokenize", content=iter([b"x" * (1 << 20)] * 2)).status_code == 413
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as raw:
            key = http.headers["Authorization"]
            head = f"POST /x HTTP/1.1\r\nHost: h\r\nAuthorization: {key}\r\n"
            raw.sendall(f"{head}Content-Length: 99999999\r\n\r\n".encode())
            assert b" 413 " in raw.recv(99)


def test_a_client_that_stops_reading_is_dropped_and_is_no_hung_engine(standin, monkeypatch):
    monkeypatch.setattr("inferenceos.serving.gateway._CLIENT_SECONDS", 2)
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        traffic = service.keeper.traffic
        with http.stream(
            "POST", "/detokenize", json={"tokens": [int.from_bytes(b"x" * 400)] * 30_000}
        ):
            time.sleep(0.5)
            assert (traffic.in_flight, traffic.silent_since) == (1, {})
            eventually(lambda: not traffic.in_flight)


@pytest.mark.parametrize(("text", "said"), [('{\n "a": 1\n}', "a request"), ("", "Other users")])
def test_recording_spoils_no_other_file_and_fills_no_public_one(tmp_path, text, said):
    (path := tmp_path / "file.json").write_text(text)
    path.chmod(0o644)
    with pytest.raises(inferenceos.BadInput, match=said), inferenceos.serve(port=0, record=path):
        pass
    assert path.read_text() == text


def test_text_is_kept_only_when_asked_and_then_makes_a_workload(standin, home, tmp_path):
    path = tmp_path / "requests.jsonl"
    with (
        inferenceos.serve(**standin(), port=0, record=path) as service,
        client(service.ready) as http,
    ):
        for number in range(3):
            chat(http, f"pomegranate {number}", user="someone")
        eventually(lambda: len(service.remote().status().samples) == 3)
        inferenceos.diagnose(url=service.ready.url, api_key_file=service.ready.key_file)
    assert not any(b"pomegranate" in p.read_bytes() for p in home.rglob("*") if p.is_file())
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert json.loads(path.read_text().splitlines()[0]).keys() == {"messages", "max_tokens"}
    assert load_workload(str(path)).classes[0].weight == 3
