"""How often a local model's opinion helps, on recorded faults with a second, harmless signal added.

python benchmarks/opinion.py [--engine ENGINE] EVIDENCE_FOLDER [SIZE ...]
"""

import argparse
from collections import Counter
from pathlib import Path

from faults import EXPECTED
from models import smollm

from inferenceos.diagnosis.evidence import Evidence
from inferenceos.diagnosis.findings import find
from inferenceos.diagnosis.opinion import consult, reason_to_escalate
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


def cases(folder):
    """Without their control runs, as for a server that we cannot reload."""
    for fault, truth in EXPECTED.items():
        seen = Evidence.model_validate_json((folder / f"{fault}.json").read_bytes())
        for part, changes in DISTRACTIONS:
            changed = {part: getattr(seen, part).model_copy(update=changes), "controls": {}}
            case = seen.model_copy(update={**changed, "staged": True})
            findings = find(case)
            if truth in [each.id for each in findings] and reason_to_escalate(case, findings):
                yield case, findings, truth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", nargs="*", default=["135M", "360M", "1.7B"])
    parser.add_argument("--engine", default="source")
    given = parser.parse_args()
    build = open_build(given.engine, Settings())
    for size in given.sizes:
        model = open_model(smollm(size, "Q4_K_M" if size == "1.7B" else "Q8_0", build))
        tally = Counter()
        with build.serve(Launch(model, 2048), Settings().timeouts) as server:
            for evidence, found, cause in cases(given.folder):
                rules = found[0].id == cause
                try:
                    advised = consult(server, evidence, found).findings[0] == cause
                except EngineFailure:
                    tally["invalid"], advised = tally["invalid"] + 1, rules
                tally.update(cases=1, rules=rules, helped=advised > rules, misled=advised < rules)
        print(size, dict(tally), flush=True)
