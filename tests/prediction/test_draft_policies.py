"""The simulator's choice of a draft size for each kind of request."""

import pytest

from inferenceos.cards.draft_policy import RequestKind, sizes_in
from inferenceos.measure.trial import Figures, Transcript
from inferenceos.prediction.cost import Curve, Objective
from inferenceos.prediction.draft_policies import DraftPolicyComposer
from inferenceos.prediction.pass_cost import PassCost, rank
from inferenceos.prediction.speculation import DraftRun, Guess, Simulator

COST = PassCost(Curve({1: 0.04, 4: 0.055, 8: 0.09, 16: 0.13}), 0, on_cpu=True)
NEW, COPIED = list(range(1000, 1100)), list(range(100))
TRANSCRIPTS = [
    Transcript("chat", COPIED[:30], NEW, 100, RequestKind.OPEN),
    Transcript("edit", COPIED, COPIED, 100, RequestKind.COPY),
    Transcript("long", list(range(2000, 4000)), NEW[:10], 10, RequestKind.LONG),
]
PLAIN = {
    each.class_name: Figures(len(each.prompt) / 80, 0.04, len(each.prompt), len(each.answer) - 1)
    for each in TRANSCRIPTS
}
SPEED = Objective(dict.fromkeys(PLAIN, 1), "speed")


@pytest.fixture
def simulator():
    simulator = Simulator(TRANSCRIPTS)
    guesses = [Guess(right=n % 3 != 0, confidence=0.9) for n in range(100)]
    simulator.drafts["d"] = DraftRun([guesses] * 3, Curve({1: 0.004, 64: 0.08}), 0.0012)
    return simulator


def test_a_policy_gains_in_every_kind_where_any_fixed_setting_loses_in_one(simulator):
    policies = DraftPolicyComposer(simulator, True, ["d"]).best(PLAIN, COST, SPEED)
    best = rank(policies, PLAIN, COST, SPEED)[0]
    sizes = sizes_in(best.speculation.changes["draft_policy"])
    assert [size.length for size in sizes.values()] == [3, 15, 0, 0]
    assert best.worst_request_gain == 1
    fixed = [
        simulator.replay(
            {"ngram": "simple:3:15", "draft": f"d:{length}:0"}, methods_share_length=True
        )
        for length in (1, 3, 7, 15)
    ]
    for each in rank(fixed, PLAIN, COST, SPEED):
        assert each.gain < best.gain and each.worst_class_gain < 0.95


def test_the_break_even_acceptance_is_what_the_drafts_cost(simulator):
    (policy,) = DraftPolicyComposer(simulator, False, ["d"]).best(PLAIN, COST, SPEED)
    # Three drafted tokens add 15 ms to a pass and take 12 ms, and each accepted one saves 40 ms.
    chat = sizes_in(policy.changes["draft_policy"])[RequestKind.OPEN]
    assert chat.break_even == pytest.approx((15 + 12) / 40 / 3, abs=0.02)


def test_one_request_that_loses_is_seen_behind_a_class_that_gains():
    reordered = [token for start in range(96, 0, -4) for token in range(start, start + 4)]
    edits = [Transcript("edit", COPIED, answer, 100) for answer in [COPIED] * 5 + [reordered]]
    replay = Simulator(edits).replay({"ngram": "simple:3:15"})
    (forecast,) = rank([replay], {"edit": PLAIN["edit"]}, COST, SPEED)
    assert forecast.worst_class_gain > 1.3
    assert forecast.worst_request_gain < 0.9
