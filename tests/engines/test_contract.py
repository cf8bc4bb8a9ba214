"""What every adapter must do, on the real engine."""

import json

import httpx
import pytest
from support.harness import eventually, is_gone

from inferenceos.cards import all_cards, launch_for
from inferenceos.errors import EngineFailure
from inferenceos.machine.usage import process_tree
from inferenceos.measure.trial import check_cache
from inferenceos.measure.workloads.workload import ask
from inferenceos.options import Timeouts
from inferenceos.setup import Setup

VALUES = {
    "threads": 2,
    "micro_batch": 128,
    "flash_attention": True,
    "kv_type": "q8_0",
    "load_mode": "none",
}
QUESTION = ask("What is the capital of France?", 12)


@pytest.fixture(
    scope="module", params=["engine", "ollama", pytest.param("ik", marks=pytest.mark.slow)]
)
def build(request):
    return request.getfixturevalue(request.param)


def serving(build, model, **values):
    setup = Setup(engine=build.program, context=512).changed(values)
    return build.serve(launch_for(setup, build, model, 512), Timeouts(60, 60))


@pytest.fixture(scope="module")
def server(build, starter):
    with serving(build, starter, **VALUES) as server:
        yield server


def test_it_answers_and_counts(server):
    reply = server.chat(QUESTION)
    assert "Paris" in reply.text
    assert 0 < reply.first_token_seconds < reply.seconds
    assert reply.prompt_tokens == pytest.approx(len(server.prompt_tokens(QUESTION)), abs=2)


def test_tokens_lose_no_text(server):
    text = "Caf\u00e9 \U0001f99c\n\tx = 1;  <|im_end|>"
    assert server.detokenize(server.tokenize(text)) == text


def test_probabilities_agree_with_generation_up_to_the_end(server):
    prompt = server.prompt_tokens(QUESTION)
    answer = server.generate(prompt, 4)
    likely, ended = server.next_token([*prompt, *answer[:3]])
    assert (max(likely, key=likely.get), ended) == (answer[3], False)
    assert server.prefill_seconds(prompt) > 0


def test_every_setting_is_read_back(server, starter):
    assert all(all_cards()[key].took_effect(v, server.loaded) for key, v in VALUES.items())
    assert (server.loaded.context, server.loaded.device_bytes) == (512, 0)
    assert check_cache(starter, server.loaded).verdict == "match"


def test_a_prompt_that_is_too_long_is_refused_and_not_cut(server):
    with pytest.raises(EngineFailure):
        server.chat(ask("word " * 600, 2))
    assert server.is_healthy()


def test_a_clients_openai_stream_is_admitted_and_timed(server):
    fields = {"model": "any", "messages": QUESTION.messages, "max_tokens": 6, "stream": True}
    fields["stream_options"] = {"include_usage": True}
    body = server.admit("POST", "/v1/chat/completions", fields) or json.dumps(fields)
    url = f"{server.url}/v1/chat/completions"
    answer = httpx.post(url, content=body, headers=server.headers, trust_env=False)
    assert server.timing(answer.content, 1).tokens >= 5


def test_it_leaves_when_asked_with_all_its_children(build, starter):
    with serving(build, starter) as server:
        processes = process_tree(server.process)
        assert server.stop()
        with pytest.raises(EngineFailure):
            server.check_alive()
    eventually(lambda: all(map(is_gone, processes)))
