"""The speculation search, replayed on real trials of the 135M that benchmarks/recording.py made."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from support.harness import User
from support.replay import replay

from inferenceos.cards import all_cards
from inferenceos.engines import Reply
from inferenceos.measure.plan import Plan
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.workload import ask
from inferenceos.prediction.cost import Objective
from inferenceos.setup import Setup
from inferenceos.store import StepOutcome
from inferenceos.tuning.policy import policy_for
from inferenceos.tuning.speculation_trials import SpeculationTrials
from inferenceos.tuning.trade_off_finalist import trade_off_finalists

RECORDING = Path(__file__).parents[1] / "fixtures/edit-135m.json.gz"
pytestmark = pytest.mark.usefixtures("scripted")


def search(change_reply=None, **settings):
    def edit(trial):
        if not (change_reply and trial.setup.get("ngram")):
            return trial
        replies = {
            name: tuple(reply.model_copy(update=change_reply(name, reply)) for reply in each)
            for name, each in trial.replies.items()
        }
        return trial.model_copy(update={"replies": replies})

    return replay(RECORDING, "edit", list(all_cards().keys() - {"ngram"}), edit, **settings)


def tried_setups(run):
    return {setup for setup, _ in run.runner.asked if setup.get("ngram")}


def test_hundreds_of_settings_are_simulated_and_a_few_loads_find_the_winner():
    run = search()
    steps = run.search_log.steps
    assert 1 <= len(steps) <= 4
    assert StepOutcome.FAILED not in {step.outcome for step in steps}
    best = max(steps, key=lambda step: step.measured)
    assert run.result.finalists[0].values.items() >= best.changes.items()
    assert best.measured > 1.2


def test_the_simulation_predicts_the_engines_draft_acceptance():
    # The `cache` method's replay is only approximate.
    steps = [step for step in search().search_log.steps if step.changes != {"ngram": "cache"}]
    measured = [step.measured_acceptance for step in steps]
    assert [step.predicted_acceptance for step in steps] == pytest.approx(measured, abs=0.05)
    assert len(steps) == 3


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (
            lambda name, r: {"seconds": r.seconds * (6 if name == "edit-prose" else 0.5)},
            "slows a class",
        ),
        (lambda name, r: {"accepted": 0, "seconds": r.seconds * 0.5}, "it had no effect"),
    ],
)
def test_the_real_trial_overrules_the_simulation(change, outcome):
    run = search(change)
    assert run.search_log.steps[0].outcome == outcome
    assert not tried_setups(run) & set(run.result.finalists)


def test_a_goal_that_speculation_cannot_help_costs_no_load():
    run = search(goal="latency")
    assert (tried_setups(run), run.result.finalists) == (set(), [])
    assert "cannot help" in run.search_log.skipped["ngram"]


def test_the_current_speculation_stays_when_there_is_no_time_to_compare_it():
    plain = Setup(engine="llama-server", context=4096).changed({"threads": 2})
    current = plain.changed({"ngram": "simple:3:7"})
    forecaster = SimpleNamespace(
        policy=policy_for("balanced", "normal"),
        forecasts=lambda trial: [],
        not_simulated=lambda trial: [],
        search_log=SimpleNamespace(has_time_for=lambda seconds: False),
        objective=None,
    )

    class Trials(SpeculationTrials):
        def _setup_with(self, changes):
            return plain.changed(changes)

    trial = Trial(setup=plain, purpose="search")
    choices = Trials(forecaster, trial, trial, Plan("search", {}), None).choices(current)
    assert choices[0] == (current, 1)
    assert all(each.gain < 1 for each in choices[1:])


@pytest.mark.parametrize(
    ("seconds", "has_time", "lead"), [(1.5, True, "1.33"), (2.3, True, None), (2.3, False, "1.37")]
)
def test_a_trade_off_is_offered_unless_it_loses_its_lead_with_speculation(seconds, has_time, lead):
    start = Setup(engine="llama-server", context=4096).changed({"flash_attention": False})
    race = SimpleNamespace(
        trade_offs={start.defaults(): 1.48},
        gain=1.08,
        candidates=SimpleNamespace(inputs=SimpleNamespace(start=start)),
    )
    user, ngram = User(), {"ngram": "simple:3:47"}
    winner, trade_off = start.changed(ngram), start.defaults().changed(ngram)

    def trial(setup, *_):
        taken = {start: 3, winner: 2, trade_off: seconds}[setup]
        reply = Reply(prompt_tokens=9, tokens=9, first_token_seconds=1, seconds=taken)
        return Trial(setup=setup, purpose="search", replies={"turns": (reply,)})

    search_log = SimpleNamespace(
        runner=SimpleNamespace(dialogue=user),
        note=user.say,
        run_trial=trial,
        has_time_for=lambda _: has_time,
    )
    speculation = SpeculationTrials(
        SimpleNamespace(search_log=search_log, objective=Objective({"turns": 1}, "speed")),
        trial(start),
        trial(start),
        Plan("search", {"turns": [[(ask("Hi", 9),)]]}),
        SimpleNamespace(fitted=lambda setup: setup),
    )
    assert trade_off_finalists(race, winner, speculation, search_log) == [trade_off] * bool(lead)
    assert user.was_told(f"looks {lead} times as fast") == bool(lead)
