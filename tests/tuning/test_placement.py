"""The search, replayed on trials recorded beside an NVIDIA H100."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.replay import replay

from inferenceos.cards import ALL_LAYERS, check_effect
from inferenceos.engines import Estimate
from inferenceos.errors import EngineFailure
from inferenceos.measure.comparison import Block, Criteria, conclude
from inferenceos.measure.trial import check_cache
from inferenceos.models import Model
from inferenceos.models.header import Tensor
from inferenceos.prediction.placement import Memory, growth_bytes
from inferenceos.setup import Setup
from inferenceos.tuning.gpu_placement import GpuPlacer
from inferenceos.units import GIB, MIB

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.usefixtures("scripted")


def test_the_search_finds_the_recorded_winner_in_a_few_loads():
    run = replay(FIXTURES / "dense-8.json.gz")
    winner = run.result.finalists[0]
    assert {"cpu_ffn": 13, "kv_type": "q8_0"}.items() <= winner.values.items()
    assert sum("placement" in step.why for step in run.search_log.steps) <= 3
    confirming = [trial for trial in run.runner.recorded if trial.purpose == "confirm"]
    sides = ([t for t in confirming if t.setup == setup] for setup in (winner.defaults(), winner))
    comparison = conclude(list(map(Block, *sides)), Criteria({"requests": 1}, "speed"))
    assert (comparison.outcome, round(comparison.speedup.estimate, 2)) == ("improved", 1.78)


def test_a_reviewed_profile_is_tried_before_the_placements():
    steps = replay(FIXTURES / "dense-8.json.gz", reviewed={"threads": 3}).search_log.steps
    assert (steps[0].why, steps[0].changes) == ("a reviewed profile", {"threads": 3})
    assert any("placement" in step.why and step.outcome == "kept" for step in steps)


def test_placements_build_on_a_reviewed_profile_that_was_kept():
    run = replay(FIXTURES / "dense-8.json.gz")
    winner = run.result.finalists[0]
    reviewed = {"backend_sampling": True}

    def as_the_profiles(trial):  # The winner's recorded race trial stands in for the profile's.
        is_it = (trial.setup, trial.purpose) == (winner, "race")
        return trial.model_copy(
            update={"setup": winner.defaults().changed(reviewed)} if is_it else {}
        )

    run = replay(
        FIXTURES / "dense-8.json.gz", edit=as_the_profiles, reviewed=reviewed, effort="thorough"
    )
    assert run.search_log.steps[0].outcome == "kept"
    placed = [setup for setup, _ in run.runner.asked if setup.get("gpu_layers")]
    assert {setup.get("backend_sampling") for setup in placed} == {True}


def test_the_first_placement_of_an_moe_keeps_as_much_on_the_gpu_as_the_defaults_do():
    """With less there, or with a quantised KV cache, it generates more slowly than the defaults."""
    run = replay(FIXTURES / "moe-8.json.gz")
    first = next(setup for setup, _ in run.runner.asked if setup.settings)
    by_default = run.runner.recorded[0].loaded.size_of("weights", on_host=False)
    assert run.placer.memory.layout.on_device(first).total == pytest.approx(by_default, rel=0.01)
    assert (first.get("micro_batch"), first.get("kv_type")) == (2048, None)


def test_after_a_huge_gain_small_ones_are_not_tried():
    def threads_tried(**settings):
        steps = replay(FIXTURES / "moe-8-q8.json.gz", **settings).search_log.steps
        assert any(step.outcome == "kept" for step in steps)
        return any("threads" in step.changes for step in steps)

    assert (threads_tried(), threads_tried(effort="thorough")) == (False, True)


def test_the_middle_grounds_of_a_placement_have_a_smaller_ubatch_or_map_the_weights():
    run = replay(FIXTURES / "moe-8.json.gz")
    start = run.runner.recorded[0].setup
    (winner,) = (trial.setup for trial in run.runner.recorded if trial.stress)
    smaller, mapped = run.placer.middle_grounds(winner, start)
    assert smaller.get("micro_batch") == winner.get("micro_batch") // 2
    assert mapped.changes_from(winner) == {"load_mode": None}
    assert run.placer.middle_grounds(start, start) == []


@pytest.mark.parametrize(("generation", "is_tried"), [(0.93, False), (0.87, True)])
def test_the_race_tries_the_middle_ground_only_after_a_clear_loss(generation, is_tried):
    path = FIXTURES / "moe-8-q8.json.gz"
    observed = next(each for each in replay(path).runner.recorded if each.purpose == "observe")
    token_seconds = observed.replies["requests"][0].token_seconds / generation

    def slowed(trial):
        if trial.purpose != "race":
            return trial
        (reply,) = trial.replies["requests"]
        seconds = reply.first_token_seconds + (reply.tokens - 1) * token_seconds
        slow_reply = reply.model_copy(update={"seconds": seconds})
        return trial.model_copy(update={"replies": {"requests": (slow_reply,)}})

    steps = replay(path, edit=slowed).search_log.steps
    assert any(step.outcome == "kept" for step in steps)
    assert any("generation speed" in step.why for step in steps) == is_tried


@pytest.mark.parametrize("name", ["dense-12", "small-8"])
def test_a_model_that_fits_whole_keeps_the_defaults(name):
    run = replay(FIXTURES / f"{name}.json.gz", effort="quick")
    assert [setup for setup in run.result.finalists if setup.settings] == []


@pytest.mark.parametrize("name", ["moe-6", "moe-12", "dense-6"])
def test_with_other_amounts_free_the_fit_is_the_one_that_survived_a_full_context(name):
    run = replay(FIXTURES / f"{name}.json.gz", effort="quick")
    (stressed,) = (trial for trial in run.runner.recorded if trial.stress)
    assert run.placer.fitted(stressed.setup, grow=True) == stressed.setup
    assert stressed.stress.free_bytes >= run.placer.reserve_bytes


@pytest.mark.parametrize("name", ["moe-8", "dense-8"])
def test_our_arithmetic_agrees_with_every_recorded_load(name):
    run = replay(FIXTURES / f"{name}.json.gz")
    model = run.placer.memory.model
    placed = [t for t in run.runner.recorded if t.loaded.buffers and t.setup.get("gpu_layers")]
    for trial in placed:
        check_effect(trial.setup, model, trial.loaded)
        assert check_cache(model, trial.loaded).verdict == "match"
        held = trial.loaded.device_bytes - trial.loaded.size_of("compute", on_host=False)
        assert run.placer.memory.device_bytes(trial.setup) == pytest.approx(held, abs=2 * MIB)
    (stressed,) = (trial for trial in placed if trial.stress)
    grown = stressed.stress.needed_bytes - stressed.loaded.device_bytes
    assert grown <= growth_bytes(model, stressed.setup) + 16 * MIB
    with pytest.raises(EngineFailure, match="should hold"):
        check_effect(
            stressed.setup.changed({"cpu_experts": None, "cpu_ffn": None}), model, stressed.loaded
        )


KEYS = {"block_count": 20, "attention.head_count": 8, "embedding_length": 1024}
MEMORY = Memory(
    Model(
        (),
        {"general.architecture": "llama", **{f"llama.{key}": value for key, value in KEYS.items()}},
        [
            Tensor(f"blk.{n}.{part}.weight", "f16", 1, mib * MIB)
            for n in range(20)
            for part, mib in (("attn_q", 30), ("ffn_up", 300))
        ],
    )
)
WHOLE = Setup(engine="e", context=4096).changed({"gpu_layers": ALL_LAYERS})


@given(st.integers(3 * GIB, 7 * GIB), st.integers(0, GIB), st.integers(0, 512 * MIB))
def test_a_fitted_setup_leaves_the_reserve_and_wastes_less_than_a_layer(free, draft, reserve):
    def estimate(setup):
        return Estimate((free,), (MEMORY.device_bytes(setup) + draft,))

    placer = GpuPlacer(MEMORY, frozenset(), reserve, estimate)
    setup = placer.fitted(WHOLE)
    spare = free - MEMORY.device_bytes(setup) - draft - growth_bytes(MEMORY.model, setup) - reserve
    assert 0 <= spare < 300 * MIB
    assert (
        MEMORY.device_bytes(placer.fitted(setup, shortfall_bytes=MIB))
        == MEMORY.device_bytes(setup) - 300 * MIB
    )


def test_a_split_fills_devices_by_bytes_and_not_by_layers():
    assert MEMORY.split(WHOLE.changed({"cpu_ffn": 10}), [GIB, GIB]) == "14,7"
