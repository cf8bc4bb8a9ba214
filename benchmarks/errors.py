"""How often a setup is found faster than itself. The tests replay the noise that this records.

python benchmarks/errors.py --engine source [--runs 20] [--record tests/fixtures/noise.json]
python benchmarks/errors.py --replay tests/fixtures/noise.json
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from models import smollm

from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.measure.statistics import decide
from inferenceos.settings import Settings, load_settings
from inferenceos.workflows.experiment import experiment


def times_improved(draw, replays):
    """Run the stopping rule on ratios from `draw`, and count the verdicts of "improved"."""
    count = 0
    for _ in range(replays):
        ratios = [draw()]
        while not (verdict := decide(ratios)):
            ratios.append(draw())
        count += verdict[0] == "improved"
    return count


def print_replays(noise):
    rng = random.Random(1)
    false_gains = times_improved(lambda: rng.choice(noise), 1000)
    print(f"A setup against itself, in replays: improved in {false_gains} of 1,000 (target: 20)")
    found = times_improved(lambda: 1.2 * rng.choice(noise), 100)
    print(f"A true gain of 20%, in replays: improved in {found} of 100 (target: 90)")


def real_runs(build, count):
    options = {
        "model": smollm("135M", "Q8_0", build),
        "engine": [build.program],
        "workload": "chat",
    }
    with tempfile.TemporaryDirectory() as home:
        settings = load_settings(**options, home=home)
        for _ in range(count):
            result = experiment(settings, [], Dialogue(), {"threads": "default"})
            print(f"  {result.outcome}: {result.speedup}", flush=True)
            yield result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument(
        "--record", type=Path, help="write each block's ratio here, for the replays"
    )
    parser.add_argument("--replay", type=Path, help="only replay the ratios in this file")
    given = parser.parse_args()
    if given.replay:
        raise SystemExit(print_replays(json.loads(given.replay.read_text())))
    results = list(real_runs(open_build(given.engine, Settings().cache_dir), given.runs))
    print(
        f"Improved in {sum(r.outcome == 'improved' for r in results)} of {len(results)} (target: "
        "1 of 20)"
    )
    if given.record:
        ratios = [
            round(ratio, 4)
            for each in results
            if each.comparison
            for ratio in each.comparison.ratios
        ]
        given.record.write_text(json.dumps(ratios) + "\n")
