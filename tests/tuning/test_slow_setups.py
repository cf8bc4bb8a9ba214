"""A starting setup that crawls, and a winner that generates more slowly."""

import json
from pathlib import Path

import pytest
from support.harness import User

from inferenceos.settings import load_settings
from inferenceos.workflows.tune import tune

OTHERS = ("threads", "prompt_threads", "micro_batch", "kv_type")
CRAWLING = {"when": "--flash-attn off", "token_ms": 900, "prompt_ms": 200}


def run(options, user=None, flags=(), **more):
    settings = load_settings(**{**options, **more}, skip=OTHERS)
    return tune(settings, flags, user or User(), yes=True, fresh=True)


def test_a_crawling_setup_is_sent_only_a_few_requests(standin):
    options = standin(CRAWLING)
    result = run(options, flags=["-fa", "off", "-c", "4096"], workload="mixed")
    quality = result.verdicts[-1].quality
    assert (result.saved, result.setup.settings) == (True, ())
    assert quality.stand_in == "flash_attention=default"
    assert quality.checks[-1].name == "divergence from the slow setup"
    log = Path(options["engine"][0]).with_suffix(".requests").read_text().splitlines()
    # These are the pilot with its warm-up, and one request in each of two blocks.
    assert sum(CRAWLING["when"] in json.loads(line)[1] for line in log) == 4


def test_a_stand_in_cannot_vouch_for_answers_that_differ_from_the_crawling_setups(standin):
    options = standin({"fault": "unsure"}, {**CRAWLING, "fault": None})
    result = run(options, flags=["-fa", "off", "-c", "4096"])
    assert not result.saved
    assert result.verdicts[0].outcome == "quality_regression"
    assert not result.verdicts[0].quality.stand_in


@pytest.mark.parametrize(("token_ms", "is_trade_off"), [(1.03, False), (1.1, True)])
def test_a_loss_in_generation_over_5_percent_needs_consent(standin, token_ms, is_trade_off):
    faster_prefill = {"when": "--flash-attn off", "prompt_ms": 0.1, "token_ms": token_ms}
    options = standin({"prompt_ms": 1}, faster_prefill)
    user = User()
    result = run(options, user, workload="long")
    assert result.verdicts[0].comparison.speedup.estimate > 3
    assert result.saved != is_trade_off
    assert any("generation is 9% slower" in each for each in user.asked) == is_trade_off
    if is_trade_off:
        assert run(options, User("trade-off"), workload="long").saved
