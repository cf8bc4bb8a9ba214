from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import measuring_job

from inferenceos.cards import Offer, card_named
from inferenceos.engines import Reply
from inferenceos.measure.plan import plan_for
from inferenceos.measure.trial import Figures, Transcript
from inferenceos.prediction.cost import CostModel, Curve, Objective, batch_overhead_tokens
from inferenceos.prediction.pass_cost import PassCost, rank, tally_of_counters
from inferenceos.prediction.speculation import DraftRun, Guess, Simulator
from inferenceos.setup import Setup

SPEED = Objective({"a": 1}, "speed")
PLAIN = {
    "a": Figures(first_token_seconds=0.1, token_seconds=0.01, prefill_tokens=100, decode_tokens=99)
}
CHEAP, LINEAR = Curve({1: 0.01, 64: 0.012}), Curve({1: 0.01, 64: 0.64})
COPY = Transcript("a", list(range(100)), list(range(100)), 100)


@pytest.mark.parametrize("value", ["simple:3:7", "mod:4:7:0", "simple:8:15+mod:3:3:0"])
@pytest.mark.slow
def test_the_replay_agrees_with_the_engines_counters(engine, starter, value):
    with measuring_job(
        engine=[engine.program], model=starter.path, workload="edit", context=1024
    ) as (
        job,
        runner,
    ):
        plan = replace(plan_for(job.inputs.workload, "search", 1).shortened(64), transcribe=True)
        trial = runner.try_trial(job.start.changed({"ngram": value}), plan)
    tallies = Simulator(trial.transcripts).replay({"ngram": value}).tallies.values()
    replies = [reply for each in trial.replies.values() for reply in each]
    assert sum(reply.accepted for reply in replies) > 10
    for counter in ("drafted", "accepted"):
        reported = sum(getattr(reply, counter) for reply in replies)
        assert sum(getattr(tally, counter) for tally in tallies) == pytest.approx(reported, rel=0.1)


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=80),
    st.lists(st.integers(0, 3), min_size=2, max_size=60),
    st.sampled_from(
        ["simple:2:7", "map-k:2:3", "map-k4v:2:3", "mod:2:7:0", "cache", "simple:4:7+mod:2:3:3"]
    ),
)
def test_a_replay_accounts_for_every_token(prompt, answer, value):
    tally = (
        Simulator([Transcript("a", prompt, answer, len(answer))])
        .replay({"ngram": value})
        .tallies["a"]
    )
    assert tally.tokens == len(answer) - 1 == tally.passes.total() + tally.accepted
    assert tally.drafted == sum((size - 1) * count for size, count in tally.passes.items())


def test_the_map_drafters_are_blind_to_the_prompt():
    simulator = Simulator([COPY, COPY])
    simple, mapped = (simulator.replay({"ngram": f"{name}:3:7"}) for name in ("simple", "map-k"))
    assert simple.tallies["a"].accepted > 160
    assert mapped.tallies["a"].accepted <= 2 * (3 + 7)  # Only the end of each prompt.


def test_only_the_mod_drafter_remembers_earlier_requests():
    later = Transcript("b", [500, 501], list(range(100)), 100)
    simulator = Simulator([COPY, later])
    assert simulator.replay({"ngram": "mod:3:7:0"}).tallies["b"].accepted > 70
    assert simulator.replay({"ngram": "simple:3:7"}).tallies["b"].drafted == 0


def test_the_curve_decides_whether_right_drafts_pay():
    replays = [Simulator([COPY]).replay({"ngram": f"simple:3:{length}"}) for length in (3, 31)]
    best = rank(replays, PLAIN, PassCost(CHEAP, 0, on_cpu=True), SPEED)[0]
    assert best.speculation.changes == {"ngram": "simple:3:31"}
    assert best.gain > 4
    assert rank(replays, PLAIN, PassCost(LINEAR, 0, on_cpu=True), SPEED)[0].gain <= 1.001


def test_a_draft_model_stops_where_it_is_unsure_and_is_charged_for_the_prompt():
    simulator = Simulator([COPY])
    guesses = [Guess(right=n % 4 != 0, confidence=0.9 if n % 4 else 0.1) for n in range(100)]
    simulator.drafts["d"] = DraftRun([guesses], Curve({1: 0.001, 64: 0.002}), 0.0005)
    bold, careful = (simulator.replay({"draft": f"d:7:{least}"}) for least in (0, 0.5))
    assert (careful.acceptance, bold.acceptance) == (1, pytest.approx(3 / 7, abs=0.03))
    assert PassCost(CHEAP, 0, True).timings_with(PLAIN, careful)[
        "a"
    ].first_token_seconds == pytest.approx(0.15)


def test_the_engines_counters_predict_a_loss_that_acceptance_hides():
    reply = Reply(
        prompt_tokens=9, tokens=100, first_token_seconds=0, seconds=1, drafted=70, accepted=49
    )
    tally = tally_of_counters(
        [reply], Setup(engine="e", context=512).changed({"ngram": "simple:3:7"})
    )
    assert PassCost(LINEAR, 0, True).figures(PLAIN["a"], tally).token_seconds > 0.0115
    assert PassCost(CHEAP, 0, True).figures(PLAIN["a"], tally).token_seconds < 0.006


def test_bandwidth_caps_what_a_flag_can_gain_but_not_what_speculation_can():
    at_the_limit = CostModel(SPEED, PLAIN, bytes_per_token=10**8, bandwidth=1e10)
    doubling = Offer(1, "", decode=2)
    assert at_the_limit.gain(card_named("threads"), doubling) < 1.05
    assert at_the_limit.gain(card_named("ngram"), doubling) > 1.8


def test_the_fixed_cost_of_a_micro_batch_is_recovered_from_one_load():
    fixed, each = 0.7, 0.0002
    shape = {"a": Figures(8 * fixed + 4096 * each, 0.02, 4096, 127)}
    curve = Curve({1: 0.02, 64: fixed + 64 * each})
    assert batch_overhead_tokens(curve, shape, 512) == pytest.approx(fixed / each)
