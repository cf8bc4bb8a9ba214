"""A recording's conversations are replayed in order, with the cache as it was."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.harness import User, measuring_job

import inferenceos
from inferenceos.measure.plan import plan_for
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.file import load_workload
from inferenceos.measure.workloads.workload import Pace, continues, primers_of
from inferenceos.settings import load_settings
from inferenceos.store.prompt_files import all_snapshots, enabled_marks
from inferenceos.tuning.pilot import pace_of
from inferenceos.tuning.search import SearchResult
from inferenceos.workflows.tune import tune


def record(speakers, size=200, answer="Done.", **fields):
    """Write a request for each letter, which names the conversation that takes a turn."""
    histories, requests = {}, []
    for number, name in enumerate(speakers):
        history = histories.setdefault(name, [{"role": "system", "content": document(name, size)}])
        history.append({"role": "user", "content": f"{number}: {document(str(number), size)}"})
        requests.append({"messages": list(history), **fields})
        history.append({"role": "assistant", "content": answer})
    Path("w.jsonl").write_text("\n".join(map(json.dumps, requests)))
    return "w.jsonl"


def tasks_of(workload):
    (only,) = workload.classes
    return [only.task(use, n) for use, count in only.distinct.items() for n in range(count)]


def number_of(turn):
    return int(turn.messages[-1]["content"].split(":")[0])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("abc", min_size=6, max_size=60), st.integers(1, 2))
def test_each_request_is_replayed_once_in_order_and_after_its_last_turn(speakers, concurrency):
    tasks = tasks_of(load_workload(record(speakers, size=1), concurrency))
    assert len(tasks) >= 3 * concurrency
    assert [
        number_of(turn) for task in sorted(tasks, key=lambda t: number_of(t[0])) for turn in task
    ] == [*range(len(speakers))]
    for task in tasks:
        sent = primers_of(task)
        for turn in task:
            known = [len(each.messages) for each in sent if continues(turn, each)]
            assert max(known, default=0) == len(turn.messages) - 2
            sent.append(turn)


def test_an_answer_is_as_long_as_the_next_turn_shows_it_was():
    def lengths(**fields):
        turns = (t for task in tasks_of(load_workload(record("aaaa", **fields))) for t in task)
        return [turn.max_tokens for turn in sorted(turns, key=number_of)]

    assert lengths(answer="word" * 300, max_tokens=32000) == [300, 300, 300, 128]
    assert lengths(answer="word" * 300, max_tokens=50) == [50] * 4


def test_a_retry_and_claude_codes_stamp_do_not_break_a_conversation():
    lines = Path(record("aaaaaa")).read_text().splitlines()
    stamped = [
        {
            "system": f"x-anthropic-billing-header: cch={n:05};",
            "messages": json.loads(line)["messages"][1:],
        }
        for n, line in enumerate([*lines[:3], *lines[2:]])
    ]
    Path("w.jsonl").write_text("\n".join(map(json.dumps, stamped)))
    workload = load_workload("w.jsonl")
    assert (workload.conversations, list(map(len, tasks_of(workload)))) == (1, [2, 2, 2])


def test_requests_that_share_only_a_system_prompt_stay_apart():
    system = {"role": "system", "content": "Be brief."}
    requests = ({"messages": [system, {"role": "user", "content": c}]} for c in "abcdef")
    Path("w.jsonl").write_text("\n".join(map(json.dumps, requests)))
    workload = load_workload("w.jsonl")
    assert (workload.conversations, {*map(len, tasks_of(workload))}) == (0, {1})


def test_a_slow_engine_gets_fewer_turns_before_shorter_answers():
    workload = load_workload(record("a" * 18, max_tokens=16))
    slow = workload.sized(Pace(reading=1e6, generating=1.01), 8192, 12)
    assert [turn.max_tokens for turn in slow.classes[0].task("search", 0)] == [16] * 3


@pytest.mark.parametrize(
    ("flags", "loses"), [((), False), (("-np", "1", "--cache-ram", "0"), True)]
)
def test_the_real_engine_prefills_only_what_it_would_have(engine, starter, flags, loses):
    workload = record("ab" * 6, size=120, max_tokens=2)
    options = {"engine": [engine.program], "model": starter.path, "workload": workload}
    with measuring_job(flags, **options, context=1024) as (job, runner):
        trial = runner.try_trial(job.start, plan_for(job.inputs.workload, "confirm", 1))
    assert len(trial.replies["requests"]) == 4
    assert trial.needless_prefill_share > 0.4 if loses else trial.needless_prefill_share == 0


@pytest.mark.parametrize("workload", ["agent", "ab" * 18, "a" * 36])
def test_slots_are_tuned_only_if_conversations_push_each_other_out(standin, workload):
    path = workload if workload == "agent" else record(workload, max_tokens=16)
    options = {**standin({"prompt_ms": 1}), "workload": path, "context": 8192}
    result = inferenceos.tune(**options, flags=["-np", "1"], yes=True)
    takes_turns = workload != "a" * 36
    assert result.saved == takes_turns
    assert result.setup.get("slots") == {"agent": 3, "ab" * 18: 2}.get(workload, 1)


@pytest.mark.parametrize("agrees", [False, True])
def test_a_tune_for_an_agent_measures_the_prompt_cache_and_asks(
    engine, tiny, home, monkeypatch, agrees
):
    monkeypatch.setattr("inferenceos.workflows.prompt_cache_offer._WORTH_OFFERING", 0)
    monkeypatch.setattr(
        "inferenceos.workflows.tune.search",
        lambda _, __, ___, pilot, *____: SearchResult([], pace_of(pilot)),
    )
    options = {"engine": [engine.program], "model": tiny, "workload": "agent", "context": 4096}
    user = User(*["Keep this model's prompts"] * agrees)
    result = tune(load_settings(**options), ["-t", "1"], user, yes=True)
    assert result.prompt_cache.prompt_tokens > 256, user.heard
    assert bool(enabled_marks(home / "prompts")) == agrees
    assert user.was_told("start --prompt-cache") != agrees
    assert not [*all_snapshots(home / "prompts"), *home.glob("keys/*")]
