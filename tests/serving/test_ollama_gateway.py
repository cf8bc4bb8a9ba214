import json

import psutil
import pytest
from chaos import stage_tune
from support.harness import client

import inferenceos

LONG = "word " * 300


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def requests(text):
    history = turns(*[text[: len(text) // 8]] * 9)
    result = [{"type": "tool_result", "tool_use_id": "1", "content": text}]
    one = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
    bodies = [
        ("/api/chat", {"messages": turns(text)}),
        ("/api/chat", {"messages": history}),
        ("/api/generate", {"prompt": text}),
        ("/api/embed", {"input": text}),
        ("/api/embeddings", {"prompt": text}),
        ("/v1/embeddings", {"input": ["short", text]}),
        ("/v1/completions", {"prompt": text}),
        ("/v1/chat/completions", {"messages": turns(f"{text}\ud83d"), "stream": True}),
        ("/v1/chat/completions", {"Messages": history}),
        ("/v1/messages", {"messages": history}),
        ("/v1/messages", {"system": text, "messages": turns("Hello.")}),
        ("/v1/messages", {"messages": turns(result)}),
        ("/v1/responses", {"input": text}),
        ("/v1/responses", {"input": history}),
    ]
    return [(path, json.dumps({**body, **one})) for path, body in bodies]


@pytest.fixture
def served(ollama, starter):
    options = {"engine": [ollama.program], "model": starter.path, "context": 256}
    stage_tune(options, {"threads": 1})  # Ollama's threads crawl when other work shares the cores.
    with inferenceos.serve(**options, port=0) as service, client(service.ready) as http:
        yield service, http


def test_an_overlong_prompt_is_refused_on_every_route_and_one_that_fits_is_answered(served):
    _, http = served
    for path, body in requests(LONG):
        answer = http.post(path, content=body)
        assert (path, answer.status_code, "context length" in answer.text) == (path, 400, True)
    for path, body in requests("word " * 64):  # It has more bytes than the context has tokens.
        assert (path, http.post(path, content=body).status_code) == (path, 200)


def test_the_openai_route_refuses_at_the_same_token_as_ollamas_own(served):
    _, http = served
    statuses = set()
    for words in range(244, 250):
        body = {"messages": turns("word " * words), "max_tokens": 1, "options": {"num_predict": 1}}
        own = http.post("/api/chat", json=body).status_code
        assert http.post("/v1/chat/completions", json=body).status_code == own
        statuses.add(own)
    assert statuses == {200, 400}


def test_hints_do_not_load_the_model_again_and_sampling_options_pass(served):
    service, http = served
    runners = psutil.Process(service.ready.engine_pid).children()
    options = {"num_ctx": 128, "num_thread": 3, "Num_Batch": 8, "use_mmap": True, "Num_Predict": 2}
    body = {"prompt": "Count to ten.", "stream": False, "\u212aeep_alive": 0, "Options": options}
    assert http.post("/api/generate", json=body).json()["eval_count"] == 2
    assert http.post("/api/generate", json={"options": {"num_ctx": 257}}).status_code == 400
    assert psutil.Process(service.ready.engine_pid).children() == runners
    assert http.get("/api/ps").json()["models"][0]["context_length"] == 256


def test_its_own_api_is_recorded_with_tools_and_their_results(ollama, starter, tmp_path):
    options = {"engine": [ollama.program], "model": starter.path, "context": 256}
    stage_tune(options, {"threads": 1})
    call = {"function": {"name": "read", "arguments": {"path": "notes.txt"}}}
    history = [
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Buy milk."},
    ]
    bodies = {"/api/chat": {"messages": history}, "/api/generate": {"prompt": "Say hello."}}
    file = tmp_path / "recorded.jsonl"
    with (
        inferenceos.serve(**options, port=0, record=file) as service,
        client(service.ready) as http,
    ):
        for path, body in bodies.items():
            http.post(path, json={**body, "options": {"num_predict": 2}}).raise_for_status()
    chat, generate = file.read_text().splitlines()
    assert "notes.txt" in chat
    assert "Buy milk." in chat
    assert "Say hello." in generate
