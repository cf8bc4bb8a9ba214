import contextlib
import socket

import httpx
import openai
import psutil
import pytest
from support.harness import chat, client, eventually

import inferenceos


@pytest.fixture
def real(engine, starter):
    options = {"engine": [engine.program], "model": starter.path, "flags": ["--threads", "1"]}
    with inferenceos.serve(**options, context=512, port=0) as it:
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


def test_hints_are_ignored_and_only_a_larger_context_is_refused(real):
    hints = {"keep_alive": "5m", "n_ctx": 512, "num_gpu": 0, "options": {"num_ctx": 256}}
    with client(real.ready) as http:
        assert chat(http, tokens=1, **hints).status_code == 200
        for larger in ({"n_ctx": 513}, {"Options": {"NUM_CTX": 8192}}):
            assert "this service has 512" in chat(http, **larger).json()["error"]["message"]


def test_our_own_answers_have_the_cors_header_of_the_engines(real):
    origin = {"Origin": "http://localhost:3000"}
    with client(real.ready) as http:
        answers = [
            http.get("/props", headers=origin),
            http.get("/health", headers=origin),
            http.get("/props", headers={**origin, "Authorization": "Bearer wrong"}),
            http.post("/completion", headers=origin, content=b"{"),
        ]
    assert [answer.status_code for answer in answers] == [200, 200, 401, 400]
    assert {each.headers.get("Access-Control-Allow-Origin") for each in answers} == {
        *origin.values()
    }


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
    large = {"tokens": [int.from_bytes(b"x" * 400)] * 30_000}
    with inferenceos.serve(**standin(), port=0) as service, client(service.ready) as http:
        traffic = service.supervisor.traffic
        with http.stream("POST", "/detokenize", json=large):
            eventually(lambda: traffic.in_flight and not traffic.waiting_for_engine())
        eventually(lambda: not traffic.in_flight)
        monkeypatch.setattr("inferenceos.serving.gateway.relay._CLIENT_SECONDS", 0.1)
        with http.stream("POST", "/detokenize", json=large) as answer:
            eventually(lambda: not traffic.in_flight)
            with pytest.raises(httpx.TransportError):
                answer.read()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_waiting_stream_is_kept_alive_and_still_gets_its_answer_or_error(real, monkeypatch, path):
    monkeypatch.setattr("inferenceos.serving.gateway.downstream.KEEP_ALIVE_SECONDS", 0.05)
    engine, texts = psutil.Process(real.ready.engine_pid), []
    for prompt in ("Hello.", "word " * 600):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 2, "stream": True}
        engine.suspend()
        with client(real.ready) as http, http.stream("POST", path, json=body) as answer:
            chunks = answer.iter_text()
            assert next(chunks).startswith((": keep-alive", "event: ping"))
            engine.resume()
            texts.append("")
            with contextlib.suppress(httpx.RemoteProtocolError):
                for chunk in chunks:
                    texts[-1] += chunk
    assert "[DONE]" in texts[0] or "message_stop" in texts[0]
    assert "exceeds the available context" in texts[1]
    assert ("event: error" in texts[1]) == path.endswith("messages")
