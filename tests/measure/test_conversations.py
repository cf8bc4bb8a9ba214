"""A recording's conversations are replayed in order, with the cache as it was."""

import json
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import synthetic
from support.harness import User, measuring_job

import inferenceos
from inferenceos.measure.plan import plan_for
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.file import load_workload
from inferenceos.measure.workloads.messages import chat_messages
from inferenceos.measure.workloads.workload import Pace, continues, conversations_in, primers_of
from inferenceos.models import open_model
from inferenceos.resolve.prompt_cache import remember_choice
from inferenceos.settings import load_settings
from inferenceos.store.prompt_files import all_snapshots, enabled_marks
from inferenceos.tuning.pilot import pace_of
from inferenceos.tuning.search import SearchResult
from inferenceos.workflows.job import open_job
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
    return int(turn.messages[-1]["content"].split(":")[0].split()[-1])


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


def test_few_shot_prompts_are_not_conversations():
    example = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]
    requests = ({"messages": [*example, {"role": "user", "content": f"{n}+2"}]} for n in range(60))
    Path("w.jsonl").write_text("\n".join(map(json.dumps, requests)))
    workload = load_workload("w.jsonl")
    assert (workload.conversations, len(tasks_of(workload))) == (0, 60)


def test_no_excerpt_caches_another_and_many_clients_get_one_each():
    tasks = tasks_of(load_workload(record("a" * 240, size=1), concurrency=12))
    assert len(tasks) >= 36
    assert not any(continues(one[-1], other[0]) for one, other in permutations(tasks, 2))


def test_the_search_gets_a_usual_excerpt_whose_primers_come_in_the_recorded_order():
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    for speakers in ("a" * 6 + "ab" * 6, "ab" * 3 + "a" * 6 + "ab" * 3, "ab" * 6 + "a" * 6):
        workload = load_workload(record(speakers, **options))
        assert conversations_in(workload.classes[0].task("search", 0)) == 2
    (second,) = (task for task in tasks_of(workload) if number_of(task[0]) == 6)
    assert [(number_of(each), each.options) for each in primers_of(second)] == [
        (4, options),
        (5, options),
    ]


def test_a_long_history_or_an_image_costs_an_excerpt_none_of_its_turns():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 300_000}}
    history = [{"role": "user", "content": [image, {"type": "text", "text": "x" * 80_000}]}]
    for number in range(60):
        history += [
            {"role": "assistant", "content": "OK"},
            {"role": "user", "content": f"{number}"},
        ]
    requests = ({"messages": history[: 3 + 2 * n], "max_tokens": 8} for n in range(60))
    Path("w.jsonl").write_text("\n".join(map(json.dumps, requests)))
    (sized,) = load_workload("w.jsonl").sized(Pace(prefill=30, decode=30), 32768, 12).classes
    assert len(sized.task("search", 0)) == 6
    assert 20_000 < sized.token_counts()[0] < 21_000


def test_the_parts_of_an_answer_are_one_turn_in_each_api():
    call = {"name": "look", "arguments": "{}", "call_id": "1", "type": "function_call"}
    responses = [
        {"type": "reasoning", "summary": [], "content": [{"text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"text": "Wait."}]},
        call,
        call,
    ]
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Wait."}, use, use]
    (answer,) = chat_messages(responses, "input")
    assert [answer] == chat_messages([{"role": "assistant", "content": blocks}], "messages")
    assert (answer["reasoning_content"], len(answer["tool_calls"])) == ("Hm.", 2)


def test_a_slow_engine_gets_fewer_turns_before_shorter_answers():
    workload = load_workload(record("a" * 18, max_tokens=16))
    slow = workload.sized(Pace(prefill=1e6, decode=1.01), 8192, 12)
    assert [turn.max_tokens for turn in slow.classes[0].task("search", 0)] == [16] * 3


@pytest.mark.parametrize(
    ("flags", "loses"), [((), False), (("-np", "1", "--cache-ram", "0"), True)]
)
@pytest.mark.slow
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


@pytest.mark.parametrize("is_on", [False, True])
def test_a_tune_leaves_alone_what_the_prompt_cache_would_override(engine, tmp_path, home, is_on):
    path = synthetic.write_model(tmp_path / "m.gguf", *synthetic.windowed())
    settings = load_settings(engine=[engine.program], model=path, context=512)
    home.mkdir(exist_ok=True)
    remember_choice(open_model(path), is_on, home, settings.cache_dir)
    with open_job(settings, (), User(), measures=False) as job:
        assert ("host_cache" in job.inputs.options.skipped_cards) == is_on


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
