import json
import stat
from pathlib import Path

import anthropic
import openai
import pytest
from support.harness import User, chat, client, eventually

import inferenceos
from inferenceos.measure.workloads.file import load_workload
from inferenceos.serving.recorder import recording


def request(text):
    return {"messages": [{"role": "user", "content": text}]}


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


def test_every_stream_of_the_openai_client_is_recorded_counted_and_timed(engine, starter, tmp_path):
    path = tmp_path / "requests.jsonl"
    options = {"engine": [engine.program], "model": starter.path, "context": 256, "port": 0}
    with inferenceos.serve(**options, record=path, flags=["--threads", "1"]) as service:
        key, traffic = Path(service.ready.key_file).read_text(), service.supervisor.traffic
        create = openai.OpenAI(
            base_url=f"{service.ready.url}/v1", api_key=key
        ).chat.completions.create
        for _ in range(30):
            more = {"max_tokens": 8, "stream": True, "extra_body": {"ignore_eos": True}}
            assert list(create(model="m", **request("Hello."), **more))
            eventually(lambda: not traffic.in_flight)
    assert (len(path.read_text().splitlines()), traffic.answered) == (30, 30)
    assert len(traffic.samples(0)) == 30


def test_a_request_with_no_limit_is_recorded(standin, tmp_path):
    path = tmp_path / "requests.jsonl"
    with (
        inferenceos.serve(**standin(), port=0, record=path) as service,
        client(service.ready) as http,
    ):
        assert chat(http, "France", tokens=-1).is_success
    assert json.loads(path.read_text())["messages"] == request("France")["messages"]


def test_a_service_that_stops_recording_leaves_the_lines_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr("inferenceos.serving.recorder.MAX_FILE_BYTES", 1000)
    path = tmp_path / "requests.jsonl"
    with recording(path, user := User()) as first, recording(path, User()) as second:
        first(request("one"))
        second(request("two"))
        first(request("long " * 200))
        second(request("three"))
    assert [*map(json.loads, path.read_text().splitlines())] == [
        *map(request, ("one", "two", "three"))
    ]
    assert user.was_told("Recording has stopped")


@pytest.mark.parametrize("whole_lines", [0, 1])
@pytest.mark.parametrize("length", [1, 30])
def test_recording_goes_on_after_a_cut_line(tmp_path, whole_lines, length):
    line = json.dumps(request("old"))
    (path := tmp_path / "requests.jsonl").touch(0o600)
    path.write_text(f"{line}\n" * whole_lines + line[:length])
    for text in ("new", "newer"):
        with recording(path, User()) as record:
            record(request(text))
    added = path.read_text().splitlines()[whole_lines + 1 :]
    assert [*map(json.loads, added)] == [request("new"), request("newer")]


def test_the_apis_of_coding_agents_are_recorded_with_their_tools_and_timed(
    engine, starter, tmp_path
):
    path, schema = tmp_path / "requests.jsonl", {"type": "object", "properties": {}}
    options = {"engine": [engine.program], "model": starter.path, "context": 1024, "port": 0}
    question = {"role": "user", "content": "Tell a long story about the file."}
    with inferenceos.serve(**options, record=path, flags=["--threads", "1"]) as service:
        key, url = Path(service.ready.key_file).read_text(), service.ready.url
        call = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": "A fox lived here."}
        with anthropic.Anthropic(base_url=url, api_key=key).messages.stream(
            model="m",
            max_tokens=10,
            system="You read files.",
            tools=[{"name": "read", "input_schema": schema}],
            messages=[
                question,
                {"role": "assistant", "content": [call]},
                {"role": "user", "content": [result]},
                question,
            ],
            extra_body={"temperature": 0},
        ) as stream:
            stream.until_done()
        eventually(lambda: not service.supervisor.traffic.in_flight)
        events = openai.OpenAI(base_url=f"{url}/v1", api_key=key).responses.create(
            model="m",
            max_output_tokens=10,
            instructions="You read other files.",
            tools=[{"type": "function", "name": "read", "parameters": schema}],
            input=[
                question,
                {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "A fox lived here."},
                question,
            ],
            temperature=0,
            stream=True,
        )
        assert list(events)
        eventually(lambda: len(service.remote().status().samples) == 2, 20)
    (requests,) = load_workload(str(path)).classes
    for (chat_request,) in (requests.task(purpose, 0) for purpose in ("search", "confirm")):
        roles = [message["role"] for message in chat_request.messages]
        assert roles == ["system", "user", "assistant", "tool", "user"]
        assert chat_request.options["tools"][0]["function"]["name"] == "read"
