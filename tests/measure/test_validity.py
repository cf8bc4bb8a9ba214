import subprocess
import sys

import pytest
from support.harness import laboratory

from inferenceos.engines import Loaded, Reply
from inferenceos.machine.readings import Reading
from inferenceos.measure.plan import plan_for
from inferenceos.measure.validity import Referee, Spoiled, is_impossible
from inferenceos.settings import Settings


def clocks(*ratios, power="mains"):
    return [Reading(clock_ratio=ratio, power_source=power) for ratio in ratios]


def loads(*shares):
    return [Reading(foreign_load=share) for share in shares]


@pytest.mark.parametrize(
    ("idle", "readings", "cause"),
    [
        (Reading(), clocks(0.9, 0.5, 0.5), "clock"),
        (Reading(), clocks(0.5, 0.5, power="battery"), "clock"),
        (Reading(), clocks(0.9, 0.9, power="battery"), None),
        (Reading(), clocks(0.5, 0.5, 0.5), None),
        (Reading(), clocks(0.9, 0.5, 0.9, 0.5), None),
        (Reading(), clocks(1.0, 0.65, 0.65), None),
        (Reading(power_source="mains"), clocks(0.9, power="battery"), "power source"),
        (Reading(foreign_load=0.02), loads(0.02, 0.5, 0.5), "other programs"),
        (Reading(foreign_load=0.02), loads(0.02, 0.9, 0.02), None),
        (Reading(foreign_load=0.5), loads(0.5, 0.55, 0.5), None),
        (Reading(), [Reading(steal=0.4)] * 2, "other programs"),
        (Reading(), [Reading()] * 3, None),
    ],
)
def test_what_spoils_a_run(idle, readings, cause):
    objection = Referee(Settings(foreign_load_share=0.2), idle).objection(readings)
    assert cause in objection if cause else objection is None


def test_thresholds_are_settings():
    assert Referee(Settings(require_telemetry=True), Reading()).objection([Reading()])
    assert Referee(Settings(spoiling_samples=1), Reading()).objection(clocks(0.9, 0.5))


def test_the_best_clock_is_remembered_between_runs():
    referee = Referee(Settings(), Reading())
    assert referee.objection(clocks(0.9)) is None
    assert referee.objection(clocks(0.5, 0.5))


def test_a_real_busy_neighbour_spoils_a_bounded_number_of_runs(standin):
    options = {**standin({"token_ms": 8}), "foreign_load_share": 0.01, "max_retries": 1}
    spin = [
        sys.executable,
        "-c",
        "import time\nend = time.time() + 30\nwhile time.time() < end: pass",
    ]
    with laboratory(**options) as (bench, lab), subprocess.Popen(spin) as neighbour:
        # Other tests may be running, which would count as the idle level.
        lab.referee = Referee(bench.settings, Reading(foreign_load=0))
        try:
            with pytest.raises(Spoiled, match="2 runs in a row"):
                lab.trial(bench.start, plan_for(bench.workload, "search", 1))
        finally:
            neighbour.kill()
    assert (lab.loads, lab.retries) == (2, 1)


def test_an_impossible_speed_is_refused(starter):
    def reply(seconds, **counters):
        return Reply(
            prompt_tokens=9, tokens=1000, first_token_seconds=0, seconds=seconds, **counters
        )

    assert is_impossible(reply(0.001), starter, Loaded())
    assert is_impossible(reply(5, drafted=3, accepted=9), starter, Loaded())
    assert not is_impossible(reply(0.5), starter, Loaded())
