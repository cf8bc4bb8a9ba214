"""How often a setup is found faster than itself. The tests replay the noise that this records.

python benchmarks/errors.py --engine source [--runs 20] [--record tests/fixtures/noise.json]
"""

import argparse
import json
import tempfile
from pathlib import Path

from models import smollm

from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.settings import Settings, load_settings
from inferenceos.tuning.steps import experiment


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
    given = parser.parse_args()
    results = list(real_runs(open_build(given.engine, Settings()), given.runs))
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
