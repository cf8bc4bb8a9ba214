"""Setups are compared on the same requests, and a change that did nothing is no gain."""

import json
import random
from pathlib import Path

import pytest
from support.harness import User, measuring_job

import inferenceos
from inferenceos.measure.plan import plan_for
from inferenceos.measure.workloads.file import load_workload
from inferenceos.settings import load_settings
from inferenceos.tuning.pilot import pace_of
from inferenceos.tuning.search import SearchResult
from inferenceos.workflows.experiment import experiment

ONLY_ATTENTION = ("threads", "prompt_threads", "micro_batch", "batch", "kv_type", "chunk_reuse")


def write_conversation(seed, turns=12, classes=1):
    """Each request repeats the one before, and adds a turn of random length."""
    rng, lines = random.Random(seed), []
    history = [{"role": "system", "content": "You fix code. " * rng.randint(1, 30)}]
    for turn in range(turns):
        history.append({"role": "user", "content": f"step{turn} " * rng.randint(5, 150)})
        request = {"messages": history, "max_tokens": rng.choice([8, 16, 24])}
        lines.append(json.dumps({**request, "class": f"c{turn % classes}"}))
        history.append({"role": "assistant", "content": "Done."})
    Path("w.jsonl").write_text("\n".join(lines))
    return "w.jsonl"


@pytest.mark.parametrize("seed", range(6))
def test_on_any_workload_a_setup_raced_against_itself_scores_one(standin, seed):
    """No flag changes this engine's speed, so each candidate is the leader under another name."""
    workload = write_conversation(seed, turns=12 + 6 * (seed % 3), classes=1 + seed % 3)
    options = {**standin({"prompt_ms": 0.5, "depth_ms": 0.002}), "workload": workload}
    result = inferenceos.tune(**options, effort="thorough", skip=("threads", "prompt_threads"))
    gains = [step.measured for step in result.steps]
    assert len(gains) >= 2
    assert gains == pytest.approx([1] * len(gains))


@pytest.mark.parametrize("seed", range(2))
def test_a_faster_setting_wins_on_a_growing_conversation(standin, seed):
    rules = {"prompt_ms": 0.5, "token_ms": 1}, {"when": "--flash-attn off", "prompt_ms": 0.65}
    options = {**standin(*rules), "workload": write_conversation(seed), "context": 8192}
    result = inferenceos.tune(**options, flags=["-fa", "off"], skip=ONLY_ATTENTION)
    assert result.outcome == "improved"
    assert result.setup.get("flash_attention") is not False


@pytest.fixture
def lucky_reuse(standin):
    """Chunk reuse looks twice as fast here, though the engine reuses no more with it."""
    rules = {"prompt_ms": 1}, {"when": "--cache-reuse", "token_ms": 0.5, "prompt_ms": 0.5}
    return {**standin(*rules), "workload": write_conversation(0)}


def test_the_search_drops_a_change_that_reused_nothing(lucky_reuse):
    result = inferenceos.tune(**lucky_reuse, yes=True, skip=ONLY_ATTENTION[:-1])
    (step,) = (each for each in result.steps if "chunk_reuse" in each.changes)
    assert (step.measured > 1.5, step.detail, result.saved) == (True, "it had no effect", False)


def test_confirmation_drops_it_too_and_keeps_the_rest(lucky_reuse, standin, monkeypatch):
    standin({"when": "--cache-reuse", "prompt_ms": 0.02}, {"when": "--threads 1", "token_ms": 0.2})
    monkeypatch.setattr(
        "inferenceos.workflows.tune.search",
        lambda inputs, _, __, pilot, *___: SearchResult(
            [inputs.start.changed({"chunk_reuse": 256, "threads": 1})], pace_of(pilot)
        ),
    )
    result = inferenceos.tune(**lucky_reuse, yes=True)
    assert (result.saved, result.setup.settings) == (True, (("threads", 1),))


def test_an_experiment_calls_it_no_gain(lucky_reuse):
    result = experiment(load_settings(**lucky_reuse), [], User(), {"chunk_reuse": 256})
    assert (result.outcome, "had no effect" in result.reason) == ("retained", True)


def test_requests_that_each_fit_are_timed_though_their_slots_share_a_context(engine, starter):
    Path("w.txt").write_text("\n".join(f"{word} " * 300 for word in "a b c d e f".split()))
    options = {"engine": [engine.program], "model": starter.path, "context": 512}
    plan = plan_for(load_workload("w.txt"), "search", concurrency=2).shortened(2)
    with measuring_job(**options) as (job, runner):
        trial = runner.try_trial(job.start, plan)
    assert trial.failure is None
    assert len(trial.replies["requests"]) == 2


def test_a_real_gain_is_kept_though_it_returns_an_idle_card_to_its_default(standin):
    options = standin({"token_ms": 0.4}, {"when": "--flash-attn off", "token_ms": 1})
    result = inferenceos.tune(**options, flags=["-fa", "off", "--cache-ram", "0"], yes=True)
    assert (result.saved, result.setup.settings) == (True, ())
