import itertools
import json
from pathlib import Path

import pytest
from support.harness import User, measuring_job

from inferenceos.engines import Reply
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.measure.comparison import Block, Criteria, conclude
from inferenceos.measure.experiment import Experiment
from inferenceos.measure.trial import Trial, figures
from inferenceos.measure.workloads.file import load_workload
from inferenceos.settings import load_settings
from inferenceos.setup import Setup
from inferenceos.workflows.experiment import experiment


def compare(options, **changes):
    with measuring_job(**options) as (job, runner):
        return Experiment(runner, job.inputs.workload, "speed", 9, 0).run(
            job.start, job.start.changed(changes)
        )


def test_blocks_reload_both_swap_their_order_and_never_repeat_a_prompt(standin):
    options = standin({"when": "--threads 1", "token_ms": 0.3})
    result = compare(options, threads=1)
    assert result.outcome == "improved"
    log = Path(options["engine"][0]).with_suffix(".requests").read_text().splitlines()
    timed = [
        (pid, "--threads 1" in flags, body)
        for pid, flags, body in map(json.loads, log)
        if body["max_tokens"] > 3
    ]
    loads = list(dict.fromkeys((pid, new) for pid, new, _ in timed))
    assert [new for _, new in loads][:6] == [False, True, True, False, False, True]
    assert len({(pid, str(body["messages"])) for pid, _, body in timed}) == len(timed)


def test_a_gain_that_differs_between_a_short_files_two_prompts_is_confirmed(standin):
    options = standin({"when": "--threads 1", "token_ms": 0.9, "edits": {"token_ms": 0.2}})
    prompts = ("return the whole", "talk", "chat")
    for order in itertools.count():  # Find a file that leaves one of each kind for confirmation.
        rows = ({"prompt": f"{each} {order}", "max_tokens": 60} for each in prompts)
        Path("w.jsonl").write_text("\n".join(map(json.dumps, rows)))
        if "whole" in str(list(load_workload("w.jsonl").classes[0].turns("confirm"))):
            break
    result = compare({**options, "workload": "w.jsonl"}, threads=1)
    assert (result.outcome, len(result.ratios)) == ("improved", 3)


def test_a_class_shown_slower_ends_an_open_question_only_if_nobody_can_take_the_trade_off():
    def trial(**seconds):
        replies = {
            name: (Reply(prompt_tokens=9, tokens=9, first_token_seconds=each / 2, seconds=each),)
            for name, each in seconds.items()
        }
        return Trial(setup=Setup(engine="e", context=512), purpose="test", replies=replies)

    blocks = [Block(trial(a=1, b=1), trial(a=time, b=1.1)) for time in (0.3, 0.9, 0.4, 0.8)]
    assert conclude(blocks, Criteria({"a": 1, "b": 1}, "speed")) is None
    ended = conclude(blocks, Criteria({"a": 1, "b": 1}, "speed", stops_at_a_slower_class=True))
    assert (ended.outcome, ended.slower_classes) == ("retained", ("b",))


def test_a_shorter_answer_is_no_gain():
    full = Reply(prompt_tokens=50, tokens=101, first_token_seconds=1, seconds=11)
    short = Reply(prompt_tokens=50, tokens=11, first_token_seconds=1, seconds=2)
    mute = Reply(prompt_tokens=50, tokens=1, first_token_seconds=1, seconds=1)
    assert [figures([each], [full]).seconds for each in (full, short, mute)] == pytest.approx(
        [11] * 3
    )


def test_reading_less_of_the_prompt_is_no_gain(standin):
    options = {
        **standin({"token_ms": 0}, {"when": "--threads 1", "fault": "cuts prompts"}),
        "workload": "long",
    }
    with pytest.raises(EngineFailure, match="truncated a prompt"):
        compare(options, threads=1)


def test_quality_is_judged_even_when_the_change_is_slower(standin):
    options = standin({"token_ms": 0.2}, {"when": "q4_0", "token_ms": 0.6, "fault": "unsure"})
    result = experiment(load_settings(**options), [], User(), {"kv_type": "q4_0"})
    assert result.outcome == "quality_regression"
    assert result.speedup.estimate < 1


def test_a_setting_that_the_build_lacks_is_refused_with_the_reason(standin):
    with pytest.raises(BadInput, match="no --spec-type"):
        experiment(load_settings(**standin()), [], User(), {"ngram": "simple"})
