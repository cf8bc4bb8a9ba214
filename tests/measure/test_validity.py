import contextlib
import subprocess
import sys

import pytest
from support.harness import measuring_job

from inferenceos.engines import Loaded, Reply
from inferenceos.machine.readings import Meter, Reading
from inferenceos.measure.plan import plan_for
from inferenceos.measure.validity import NoiseCheck, Spoiled, is_impossible
from inferenceos.settings import Settings


def rules(**changes):
    """The product's defaults, which other tests' environment relaxes."""
    return Settings.model_construct().validity_rules._replace(**changes)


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
    objection = NoiseCheck(rules(foreign_load_share=0.2), idle).objection(readings)
    assert cause in objection if cause else objection is None


def test_thresholds_are_settings():
    assert NoiseCheck(rules(require_telemetry=True), Reading()).objection([Reading()])
    assert NoiseCheck(rules(spoiling_samples=1), Reading()).objection(clocks(0.9, 0.5))


def test_the_best_clock_is_remembered_between_runs():
    noise_check = NoiseCheck(rules(), Reading())
    assert noise_check.objection(clocks(0.9)) is None
    assert noise_check.objection(clocks(0.5, 0.5))


def test_a_real_busy_neighbour_shows_as_foreign_load():
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    meter = Meter()
    subprocess.run([sys.executable, "-c", spin], check=True)
    assert meter.read().foreign_load > 0


def test_a_lasting_burst_spoils_a_bounded_number_of_runs(standin, monkeypatch):
    with measuring_job(**standin()) as (job, runner):
        runner.noise_check.rules = rules(max_retries=1)
        burst = contextlib.nullcontext(loads(0.9, 0.9))
        monkeypatch.setattr("inferenceos.measure.runner.sampling", lambda _: burst)
        with pytest.raises(Spoiled, match="2 trials in a row"):
            runner.try_trial(job.start, plan_for(job.inputs.workload, "search", 1))
    assert (runner.loads, runner.retries) == (2, 1)


def test_an_impossible_speed_is_refused(starter):
    def reply(seconds, **counters):
        return Reply(
            prompt_tokens=9, tokens=1000, first_token_seconds=0, seconds=seconds, **counters
        )

    assert is_impossible(reply(0.001), starter, Loaded())
    assert is_impossible(reply(5, drafted=3, accepted=9), starter, Loaded())
    assert not is_impossible(reply(0.5), starter, Loaded())
