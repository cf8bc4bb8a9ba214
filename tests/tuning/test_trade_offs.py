import pytest

from inferenceos.engines import Reply
from inferenceos.measure.comparison import Block, Criteria, conclude
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.workload import Pace
from inferenceos.prediction.cost import Curve
from inferenceos.prediction.pass_cost import PassCost
from inferenceos.setup import Setup
from inferenceos.tuning.search import SearchResult
from inferenceos.tuning.trade_offs import trade_offs_in

PLAIN = Setup(engine="e", context=512)


def trial(setup, seconds, drafted=0):
    reply = Reply(
        prompt_tokens=9, tokens=11, first_token_seconds=1, seconds=seconds, drafted=drafted
    )
    return Trial(setup=setup, purpose="confirm", replies={"requests": (reply,)})


@pytest.mark.parametrize(("seconds", "is_reported"), [((1.5, 1.6), False), ((1.5, 2.7), True)])
def test_a_loss_that_draft_counters_predict_counts_only_if_the_timings_allow_it(
    seconds, is_reported
):
    drafting = PLAIN.changed({"ngram": "simple:3:7"})
    blocks = [Block(trial(PLAIN, 2), trial(drafting, each, drafted=70)) for each in seconds * 5]
    comparison = conclude(blocks, Criteria({"requests": 1}, "speed"))
    cost = PassCost(Curve({1: 0.1, 8: 0.5}), output_share=0, on_cpu=True)
    losses = trade_offs_in(comparison, "it", SearchResult([], Pace(prefill=9, decode=9), cost))
    predicted = [each for each in losses if "draft counters" in each]
    assert [each.startswith("requests take") for each in predicted] == [True] * is_reported
