"""The published error rates, from replays of noise recorded by benchmarks/errors.py."""

import json
import math
import random
from pathlib import Path

import pytest
from errors import times_improved
from hypothesis import given
from hypothesis import strategies as st

from inferenceos.measure.statistics import LOOKS, decide, interval, student_quantile, weighted_mean

NOISE = json.loads((Path(__file__).parents[1] / "fixtures/noise.json").read_text())


def test_a_setup_against_itself_is_saved_in_at_most_20_of_1000_replays():
    rng = random.Random(1)
    assert times_improved(lambda: rng.choice(NOISE), 1000) <= 20


def test_a_true_gain_of_a_fifth_is_found_in_90_of_100_replays():
    rng = random.Random(2)
    assert times_improved(lambda: 1.2 * rng.choice(NOISE), 100) >= 90


@pytest.mark.parametrize("spread", [0.1, 0.25, 1.0])
def test_repeated_looks_keep_the_error_near_1_percent_however_loud_the_noise(spread):
    rng = random.Random(3)
    assert times_improved(lambda: math.exp(rng.gauss(0, spread)), 3000) <= 42


def test_a_sure_gain_under_5_percent_is_not_kept_and_a_loud_one_is_inconclusive():
    assert decide([1.03, 1.031, 1.029, 1.03])[0] == "retained"
    assert decide([0.8, 1.6] * 5)[0] == "inconclusive"


def test_only_a_huge_and_steady_gain_is_confirmed_after_two_or_three_blocks():
    assert decide([80.0, 85.0])[0] == "improved"
    assert [decide(each) for each in ([7.0] * 2, [9.0, 90.0])] == [None] * 2
    assert decide([3.0, 3.1, 2.9])[0] == "improved"
    assert [decide(each) for each in ([1.2] * 3, [3.0, 1.5, 5.0], [0.5] * 3)] == [None] * 3


@given(st.lists(st.floats(0.1, 10), min_size=max(LOOKS), max_size=max(LOOKS)))
def test_the_last_look_always_decides_and_swapping_sides_inverts_the_interval(ratios):
    assert decide(ratios)
    assert interval(ratios).low == pytest.approx(1 / interval([1 / each for each in ratios]).high)


def test_classes_are_averaged_geometrically_by_weight():
    assert weighted_mean({"a": 8, "b": 1}, {"a": 1, "b": 2}) == pytest.approx(2)


@pytest.mark.parametrize(
    ("degrees", "risk", "value"),
    [(1, 0.025, 12.706), (2, 0.05, 2.920), (3, 0.005, 5.841), (9, 0.001, 4.297), (40, 0.1, 1.303)],
)
def test_students_quantiles_are_those_of_the_printed_tables(degrees, risk, value):
    assert student_quantile(degrees, risk) == pytest.approx(value, abs=5e-4)
