import sys

import pytest
from support.harness import measuring_job

import inferenceos
from inferenceos import cards
from inferenceos.cards import Acts, Option, all_cards, card_named, launch_for, read_flags
from inferenceos.cards._registry import register
from inferenceos.cards._situation import Demand, Situation
from inferenceos.cards.threads import Threads
from inferenceos.engines import Loaded
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.machine import describe_machine
from inferenceos.setup import Setup
from inferenceos.tuning.pilot import PILOT

NEW_CARD = """
from inferenceos.cards import Acts, Card, Offer, Option, Risk


class Turbo(Card):
    id = "turbo"
    setting = "a made-up switch"
    acts_on = Acts.CPU
    value_type = int
    spellings = {"llamacpp": Option("--turbo")}
    quality_risk = Risk.NONE
    can_beat_bandwidth_limit = True

    def offers(self, situation):
        yield Offer(9, "why not", decode=1.5)
"""


@pytest.fixture
def dropped_in(tmp_path, monkeypatch):
    (tmp_path / "turbo.py").write_text(NEW_CARD)
    monkeypatch.setattr(cards, "__path__", [*cards.__path__, str(tmp_path)])
    all_cards.cache_clear()
    yield
    all_cards.cache_clear()
    del sys.modules["inferenceos.cards.turbo"]


def test_a_new_card_is_tuned_with_no_other_edit(dropped_in, standin):
    options = standin({"token_ms": 2}, {"when": "--turbo 9", "token_ms": 0.5})
    assert inferenceos.tune(**options, effort="quick").setup.get("turbo") == 9


@pytest.mark.slow
def test_a_quantised_cache_promises_faster_prefill_only_for_long_prompts_on_ik(engine, ik, starter):
    def gain(build, prompt_tokens):
        setup, demand = Setup(engine=build.program, context=8192), Demand(prompt_tokens)
        situation = Situation(describe_machine(), starter, setup, build, Loaded(), demand, 0)
        (offer,) = card_named("kv_type").offers(situation)
        return offer.prefill

    assert gain(engine, 5000) == 1 < gain(ik, 100) < 1.02
    assert 1.1 < gain(ik, 5000) < 1.3


def test_cards_refer_only_to_cards_that_exist():
    for card in all_cards().values():
        assert {
            *card.combines_with,
            *card.conflicts_with,
            *card.recheck_after,
        } <= all_cards().keys()


@pytest.mark.parametrize(
    "declared",
    [
        {"acts_on": Acts.CONTEXT},
        {"acts_on": Acts.WEIGHTS},
        {"spellings": {"llamacpp": Option("--ctx-size")}},
        {"spellings": {"llamacpp": Option("--threads", "-m")}},
    ],
)
def test_a_card_that_touches_the_context_or_the_weights_is_refused(declared):
    with pytest.raises(InferenceOSError, match="context size or the weights"):
        register({}, type("Sly", (Threads,), declared)())


def test_a_setup_of_another_context_is_refused(engine, starter):
    with pytest.raises(BadInput, match="2048, not the 4096"):
        launch_for(Setup(engine=engine.program, context=2048), engine, starter, 4096)


def test_an_engine_that_shrinks_the_context_is_refused(standin):
    with measuring_job(**standin({"fault": "half context"})) as (job, runner):
        assert "context of 2048" in runner.try_trial(job.start, PILOT).failure


def test_the_users_flags_split_into_card_values_and_the_rest(engine, tmp_path):
    (tmp_path / "a.gguf").touch()
    given = (
        "-t 8 --temp 0.2 -c 8192 -np 2 -ctk q8_0 --lora a.gguf --threads=3 -fa auto --spec-default"
    )
    read = read_flags(given.split(), engine)
    assert read.values == {"threads": 3, "slots": 2, "kv_type": "q8_0/f16", "ngram": "mod:24:64:48"}
    assert read.others == ("--temp", "0.2", "--lora", str(tmp_path / "a.gguf"))
    assert (read.context, read.slots_dividing_context) == (8192, 2)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("--host 0.0.0.0", "loopback"),
        ("--api-key hunter2", "own key"),
        ("--api-key=hunter2", "own key"),
        ("-hft hunter2", "HF_TOKEN"),
        ("--frobnicate", "no flag --frobnicate"),
        ("-fa -t 2", "-fa needs a value"),
        ("-t many", "threads is 'many'"),
        ("-c big", "not a number"),
    ],
)
def test_bad_flags_are_refused_by_name(engine, given, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        read_flags(given.split(), engine)
    assert "hunter2" not in str(refusal.value)


def test_values_are_typed():
    assert card_named("Flash-Attention").parse(" OFF ") is False
    assert card_named("ngram").parse("map-k:2:3+simple") == "simple:12:48+map-k:2:3"
    for name, text in (
        ("kv_type", "q3"),
        ("threads", "-4"),
        ("ngram", "simple:0:0"),
        ("context", "1"),
    ):
        with pytest.raises(BadInput):
            card_named(name).parse(text)
