"""Four slots share one context, and the engine fails every running request once it is full."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.harness import User, client

from inferenceos.engines import Loaded
from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.gateway.admission import Admission, Claim
from inferenceos.serving.traffic import Traffic
from inferenceos.settings import load_settings
from inferenceos.workflows.serve import serve

ONE_THREAD = ["--threads", "1"]  # More threads crawl when other work shares the cores.
SHARED = Loaded(context=4096, slots=4, unified_cache=True)


def turns(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def real(engine, starter):
    settings = load_settings(engine=[engine.program], model=starter.path, context=256, port=0)
    with serve(settings, ONE_THREAD, user := User()) as service, client(service.ready) as http:

        def together(requests):
            with ThreadPoolExecutor(len(requests)) as pool:
                return list(pool.map(lambda it: http.post(it[0], json=it[1]), requests))

        yield together, user


def test_long_prompts_sent_together_are_all_answered_in_every_api(real):
    together, user = real
    limits = {"max_tokens": 8, "max_output_tokens": 8, "ignore_eos": True, "stream": True}
    answers = together(
        [
            ("/v1/chat/completions", {"messages": turns("one " * 150), **limits}),
            ("/v1/messages", {"messages": turns("two " * 150), **limits}),
            ("/v1/responses", {"input": "three " * 150, **limits}),
            ("/v1/completions", {"prompt": "four " * 150, **limits}),
            ("/completion", {"prompt": [1000] * 150, **limits}),
        ]
    )
    assert [(each.status_code, "exceeded" in each.text) for each in answers] == [(200, False)] * 5
    assert sum("-- -np N" in text for text in user.heard) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_answers_that_outgrow_the_context_together_are_all_finished(real, stream):
    body = {"n_predict": 120, "ignore_eos": True, "stream": stream}
    answers = real[0]([("/completion", {"prompt": word, **body}) for word in ("A", "B", "C")])
    assert ['"predicted_n":120' in answer.text for answer in answers] == [True] * 3


def started_at_once(requests, loaded=SHARED):
    """Which requests start while none ends, the order in which all start, and what was counted."""
    counted, started, traffic = [], [], Traffic()

    def tokenize(text):
        counted.append(text)
        return text.split()

    class AtOnce(ThreadPoolExecutor):
        def submit(self, *call):
            (future := super().submit(*call)).result()
            return future

    async def run():
        admission, may_end = Admission(traffic, 128, AtOnce(), User()), asyncio.Event()

        async def send(number, fields):
            path = fields.get("path", "/completion")
            async with admission.turn(
                Claim(ClientRequest("POST", path, json.dumps(fields).encode()))
            ):
                started.append(number)
                await may_end.wait()

        tasks = [asyncio.create_task(send(*each)) for each in enumerate(requests)]
        for _ in range(
            100
        ):  # Nothing here waits for the clock, so the tasks get as far as they can.
            await asyncio.sleep(0)
        first = sorted(started)
        may_end.set()
        await asyncio.gather(*tasks)
        return first

    traffic.open(SimpleNamespace(loaded=loaded, tokenize=tokenize))
    return asyncio.run(run()), started, counted


def completion(words, limit, **more):
    return {"prompt": "word " * words, "max_tokens": limit, "stream": True, **more}


@pytest.mark.parametrize(
    ("requests", "at_once"),
    [
        ([completion(500, 100)] * 4, [0, 1, 2, 3]),
        ([completion(2200, 8)] * 2, [0]),
        ([completion(5, None), completion(5, 8)], [0]),
        ([completion(5, -1), completion(5, 8)], [0]),
        ([completion(5, None, stream=False)] * 4, [0, 1, 2, 3]),
        ([completion(5, 1000, n=3)] * 2, [0]),
        ([completion(5, 1000, prompt=["a", "b", "c"])] * 2, [0]),
        ([completion(5, 8, multimodal_data=["x"]), completion(5, 8)], [0]),
        ([completion(5, None), completion(5, None), {"path": "/tokenize"}], [0, 2]),
    ],
)
def test_requests_run_side_by_side_as_far_as_is_safe(requests, at_once):
    assert started_at_once(requests)[0] == at_once


def test_a_short_request_does_not_overtake_a_long_one():
    requests = [completion(2200, 8), completion(2200, 8), completion(5, 8)]
    assert started_at_once(requests)[:2] == ([0], [0, 1, 2])


def test_nothing_is_counted_for_a_lone_request_small_ones_or_slots_with_their_own_context():
    own = SHARED.model_copy(update={"unified_cache": False})
    assert started_at_once([completion(4000, None)]) == ([0], [0], [])
    assert started_at_once([completion(5, 8)] * 2) == ([0, 1], [0, 1], [])
    assert started_at_once([completion(4000, None)] * 2, own) == ([0, 1], [0, 1], [])
