import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import measuring_job

from inferenceos.errors import BadInput
from inferenceos.measure.plan import plan_for
from inferenceos.measure.workloads.builtin import BUILT_IN
from inferenceos.measure.workloads.file import load_workload
from inferenceos.measure.workloads.workload import Pace
from inferenceos.tuning.pilot import PILOT, pace_of

PROMPTS = ["Hello é", "Two\u2028lines", "Third", "Fourth"]
REQUESTS = [{"messages": [{"role": "user", "content": text}]} for text in PROMPTS]
LINES = "\n".join(json.dumps(request, ensure_ascii=False) for request in REQUESTS)


def prompts(plan):
    rounds = (tasks for each in plan.rounds.values() for tasks in each)
    return [repr(turn.messages) for tasks in rounds for task in tasks for turn in task]


@given(
    name=st.sampled_from(list(BUILT_IN)),
    speed=st.floats(0.2, 2000),
    concurrency=st.integers(1, 9),
    rounds=st.integers(1, 8),
    block=st.integers(0, 9),
)
def test_no_prompt_repeats_in_a_load_or_is_shared_with_the_search(
    name, speed, concurrency, rounds, block
):
    workload = BUILT_IN[name].sized(Pace(prefill=6 * speed, decode=speed), 4096, 15)
    search = prompts(plan_for(workload, "search", concurrency, rounds))
    confirm = prompts(plan_for(workload, "confirm", concurrency, rounds, block))
    assert len({*search, *confirm}) == len(search) + len(confirm)


@pytest.mark.parametrize("context", [256, 1024, 4096])
def test_built_in_requests_fit_the_context_and_long_fills_most_of_it(engine, starter, context):
    with measuring_job(engine=[engine.program], model=starter.path, context=context) as (
        job,
        runner,
    ):
        pace = pace_of(runner.try_trial(job.start, PILOT)).model_copy(
            update={"prefill": 1e6, "decode": 1e6}
        )
        with runner.load(job.start) as server:
            for name, workload in BUILT_IN.items():
                plan = plan_for(workload.sized(pace, context, 15), "confirm", 1, rounds=7)
                turns = [tasks[0][-1] for each in plan.rounds.values() for tasks in each]
                longest = max(len(server.prompt_tokens(turn)) + turn.max_tokens for turn in turns)
                assert longest < context, name
                assert name != "long" or longest > 0.6 * context


def test_requests_shrink_only_for_a_slow_engine():
    def edit_tokens(speed):
        sized = BUILT_IN["edit"].sized(Pace(prefill=6 * speed, decode=speed), 4096, 15)
        return sized.classes[0].task("search", 0)[0].max_tokens

    assert edit_tokens(70) == 160 > edit_tokens(6) > edit_tokens(0.3) >= 8


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("w.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n") + "\r\n"),
        ("W.JSONL", LINES.replace('"messages"', '"Messages"').replace('"user"', '"User"')),
        ("w.txt", LINES),
        ("w.json", json.dumps(REQUESTS, indent=2)),
        ("w.json", json.dumps([request["messages"] for request in REQUESTS])),
        ("w.json", json.dumps(PROMPTS)),
        ("w.jsonl", LINES.replace("}]}", '}, {"role": "assistant", "content": ""}]}')),
        ("w.txt", "\ufeff" + " \r\n\r\n".join(PROMPTS)),
        ("w.md", "\r\n---\r\n".join(PROMPTS)),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    (tmp_path / "clean.jsonl").write_text(LINES)
    (tmp_path / name).write_bytes(text.encode())
    assert load_workload(name).identity == load_workload("clean.jsonl").identity


def test_sampling_settings_and_classes_are_honoured(tmp_path):
    rows = [
        {"prompt": f"p{n}", "temperature": 0.9, "max_tokens": 7, "n_ctx": 1, "class": "ab"[n < 2]}
        for n in range(8)
    ]
    (tmp_path / "w.json").write_text(json.dumps(rows))
    workload = load_workload("w.json")
    (turn,) = workload.classes[0].task("search", 0)
    assert (turn.max_tokens, turn.options) == (7, {"temperature": 0.9, "seed": 0})
    assert workload.weights == {"a": 6, "b": 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{LINES}\n\n{{oops".encode(), "line 6, is not valid JSON"),
        (b'{"messages": [{"role": "robot"}]}', "line 1: messages.0.role"),
        (b'{"id": 1, "utterance": "hi"}', "the fields id, utterance. A request needs one of"),
        (b'"same"\n"same"', "only one distinct prompt"),
        (b"\n", "holds no requests"),
        (LINES.encode("utf-16"), "not UTF-8"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, content, cause):
    (tmp_path / "w.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        load_workload("w.jsonl")


def test_a_shared_system_prompt_is_cached_before_the_timing(engine, starter, tmp_path):
    brief = {"role": "system", "content": "You fix code. " * 40}
    requests = (
        {"messages": [brief, {"role": "user", "content": f"Task {n}"}], "max_tokens": 2}
        for n in range(3)
    )
    (path := tmp_path / "agent.jsonl").write_text("\n".join(map(json.dumps, requests)))
    options = {"engine": [engine.program], "model": starter.path, "workload": path, "context": 512}
    with measuring_job(**options) as (job, runner):
        (reply,) = runner.try_trial(job.start, plan_for(job.inputs.workload, "search", 1)).replies[
            "requests"
        ]
    assert 160 < reply.cached_tokens < reply.prompt_tokens - 2
