"""How often a local model's opinion helps, and how often it only follows the order of the list.

python benchmarks/opinion.py [--engine ENGINE] EVIDENCE_FOLDER [SIZE ...]
"""

import argparse
from collections import Counter
from pathlib import Path

from faults import EXPECTED
from models import smollm

from inferenceos.diagnosis.evidence import Evidence
from inferenceos.diagnosis.findings import bottlenecks
from inferenceos.diagnosis.opinion import ask_once
from inferenceos.engines import Launch
from inferenceos.engines.installed import open_build
from inferenceos.errors import EngineFailure
from inferenceos.models import open_model
from inferenceos.settings import Settings

DISTRACTIONS = (
    ("usage", {"foreign_load": 0.16}),
    ("usage", {"faults_per_second": 25}),
    ("machine", {"numa_nodes": 2}),
)
CLOSE_COSTS = 1.25


def cases(folder):
    """Recorded faults with a harmless second signal, where two causes explain the same loss."""
    for fault, truth in EXPECTED.items():
        seen = Evidence.model_validate_json((folder / f"{fault}.json").read_bytes())
        for part, changes in DISTRACTIONS:
            changed = {part: getattr(seen, part).model_copy(update=changes), "controls": {}}
            case = seen.model_copy(update={**changed, "staged": True})
            found = bottlenecks(case)
            close = len(found) > 1 and found[0].cost < CLOSE_COSTS * found[1].cost
            if close and truth in [each.id for each in found]:
                yield case, found, truth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", nargs="*", default=["135M", "360M", "1.7B"])
    parser.add_argument("--engine", default="source")
    given = parser.parse_args()
    build = open_build(given.engine, Settings().cache_dir)
    for size in given.sizes:
        model = open_model(smollm(size, "Q4_K_M" if size == "1.7B" else "Q8_0", build))
        tally = Counter()
        with build.serve(Launch(model, 2048), Settings().timeouts) as server:
            for evidence, found, cause in cases(given.folder):
                listed = sorted(each.id for each in found)
                tally.update(cases=1, rules_right=found[0].id == cause)
                try:
                    first, second = (
                        ask_once(server, evidence, found, reverse).findings[0]
                        for reverse in (False, True)
                    )
                except EngineFailure:
                    tally.update(invalid=1)
                    continue
                tally.update(
                    took_the_first_listed=(first == listed[0]) + (second == listed[-1]),
                    same_in_both_orders=first == second,
                    same_and_right=first == second == cause,
                )
        print(size, dict(tally), flush=True)
