import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import measuring_job

from inferenceos.measure.quality import Gate
from inferenceos.measure.quality.answers import MAX_DIVERGENCE
from inferenceos.measure.quality.probes import divergence
from inferenceos.measure.quality.text import contains, flaw
from inferenceos.measure.workloads.workload import Pace

PACE = Pace(prefill=500, decode=50, characters_per_token=4.5)


def failures(quality):
    return {check.name for check in quality.checks if check.result == "failed"}


@pytest.mark.slow
def test_the_gate_tells_harm_from_rounding_on_a_real_model(engine, starter):
    with measuring_job(engine=[engine.program], model=starter.path, context=1024) as (job, runner):
        gate = Gate(runner, job.start, PACE, "test")
        harmless = gate.judge(job.start.changed({"micro_batch": 64, "ngram": "simple:3:7"}))
        assert harmless.passed, harmless.summary
        assert not harmless.baseline_broken
        assert "divergence" in failures(gate.judge(job.start.changed({"kv_type": "q4_0"})))
        wrong_base = job.start.model_copy(update={"flags": ("--rope-freq-base", "10000")})
        assert "divergence" in failures(gate.judge(wrong_base))


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("unsure", "divergence"),
        ("junk", "readable text"),
        ("empty", "readable text"),
        ("loop", "readable text"),
        ("short", "length"),
        ("forgets", "recall"),
        ("crash", "engine failure"),
    ],
)
def test_a_fault_fails_its_check(standin, fault, check):
    with measuring_job(**standin({"token_ms": 0}, {"when": "--threads 1", "fault": fault})) as (
        job,
        runner,
    ):
        assert check in failures(
            Gate(runner, job.start, PACE, "test").judge(job.start.changed({"threads": 1}))
        )


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("bad drafts", "fact: capital"),
        ("late salad", "long answer"),
        ("stale cache", "cached turns"),
        ("leak", "concurrent slots"),
    ],
)
def test_passing_divergence_excuses_no_task_check(standin, fault, check):
    with measuring_job(**standin({"token_ms": 0}, {"when": "--threads 1", "fault": fault})) as (
        job,
        runner,
    ):
        quality = Gate(runner, job.start, PACE, "test").judge(job.start.changed({"threads": 1}))
    assert quality.divergence < 1e-6
    assert check in failures(quality)


def test_the_fix_for_a_broken_baseline_is_judged_by_known_answers(standin):
    rules = (
        {"token_ms": 0, "fault": "junk"},
        {"when": "--threads 1", "fault": None},
        {"when": "--threads 3", "fault": "loop"},
    )
    with measuring_job(**standin(*rules)) as (job, runner):
        gate = Gate(runner, job.start, PACE, "test")
        mended = gate.judge(job.start.changed({"threads": 1}))
        assert mended.baseline_broken
        assert mended.passed
        assert mended.divergence > MAX_DIVERGENCE
        assert not gate.judge(job.start.changed({"threads": 3})).passed


def test_the_baseline_answers_once_and_recall_spans_the_micro_batches(standin):
    with measuring_job(**standin({"token_ms": 0})) as (job, runner):
        gate = Gate(runner, job.start, PACE.model_copy(update={"characters_per_token": 6}), "test")
        assert gate.judge(job.start.changed({"threads": 1})).passed
        assert gate.judge(job.start.changed({"threads": 3})).passed
        assert runner.loads == 3
        assert gate.judge(job.start.changed({"micro_batch": 1024})).recall_depth > 2048


distributions = st.dictionaries(
    st.integers(0, 30), st.floats(0.01, 1), min_size=1, max_size=20
).map(lambda weights: {token: 0.98 * w / sum(weights.values()) for token, w in weights.items()})


@given(distributions)
def test_divergence_is_nothing_from_itself_and_large_from_a_stranger(likely):
    assert divergence(likely, likely) == pytest.approx(0, abs=1e-9)
    assert divergence(likely, {100: 0.97, 101: 0.001}) > 1
    assert divergence(likely, {}) > 1


def test_known_answers_ignore_case_and_spacing_but_not_digits():
    assert contains('{ "City" : "Lima" }', ('"city":',))
    assert not contains("It is 425.", ("42",))


def test_ordinary_text_has_no_flaw():
    assert flaw("It’s a café — and the sea is near it, so we walk there.", prose=True) is None  # noqa: RUF001
    assert flaw("A table follows.\n" + "-" * 40 + "\nIt has one row in it.") is None


@pytest.mark.parametrize(
    ("near_ties", "answer", "result"),
    [
        (True, "perhaps", "not judged"),
        (False, "perhaps", "failed"),
        (True, "bananas", "failed"),
        (True, "<call> get_weather Oslo", "failed"),
        (True, "<call>", "failed"),
        (True, True, "passed"),
    ],
)
def test_a_tool_call_that_is_lost_only_at_a_near_tie_is_no_harm(standin, near_ties, answer, result):
    baseline = {"near_ties": near_ties, "tool_answer": True}
    options = standin(baseline, {"when": "--threads 1", "tool_answer": answer})
    with measuring_job(**options) as (job, runner):
        quality = Gate(runner, job.start, PACE, "test").judge(job.start.changed({"threads": 1}))
    assert {check.name: check.result for check in quality.checks}["tool call"] == result


@pytest.mark.parametrize("near_ties", [True, False])
def test_a_poor_answer_after_a_near_tie_fails_no_check(standin, near_ties):
    options = standin({"near_ties": near_ties}, {"when": "--threads 1", "flips_ties": True})
    with measuring_job(**options) as (job, runner):
        quality = Gate(runner, job.start, PACE, "test").judge(job.start.changed({"threads": 1}))
    assert quality.passed == near_ties
    assert near_ties or {"greedy path", "readable text", "similarity"} <= failures(quality)
