"""Runs the search on trials that benchmarks/gpu.py recorded, with no engine and no GPU.

It needs the `scripted` fixture, whose clock the recorded trials advance.
"""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

from shapes import write_requests

from inferenceos import clock
from inferenceos.dialogue import Dialogue
from inferenceos.machine import Machine
from inferenceos.measure.trial import Trial
from inferenceos.measure.workload_file import load_workload
from inferenceos.models import Model
from inferenceos.models.header import Tensor
from inferenceos.settings import Settings
from inferenceos.tuning.bench import Bench
from inferenceos.tuning.ledger import Ledger
from inferenceos.tuning.placer import placer_for
from inferenceos.tuning.search import policy_after, search

BUILD = SimpleNamespace(
    kind="llamacpp",
    name="recorded",
    program="llama-server",
    cpu_features=("F16C",),
    flag=lambda *spellings: spellings[0],
    help_for=lambda flag: "known",
    values_of=lambda flag: None,
    reads_variable=lambda name: True,
)


class RecordedLab:
    dialogue = Dialogue()

    def __init__(self, trials):
        self.recorded, self.asked = trials, []

    def build_of(self, setup):
        return BUILD

    def estimate(self, setup):
        return next((t.estimate for t in self.recorded if t.estimate and t.setup == setup), None)

    def trial(self, setup, plan):
        matches = [
            t
            for t in self.recorded
            if (t.setup, t.purpose) == (setup, plan.purpose) and not t.spoiled
        ]
        turn = self.asked.count((setup, plan.purpose))
        self.asked.append((setup, plan.purpose))
        if not matches:
            return Trial(setup=setup, purpose=plan.purpose, failure="not recorded")
        trial = matches[turn % len(matches)]
        clock.sleep(trial.seconds)
        return trial.model_copy(update={"plan": plan.digest})


def replay(path, **settings):
    facts = json.loads(gzip.decompress(Path(path).read_bytes()))
    lab = RecordedLab([Trial.model_validate(each) for each in facts["trials"]])
    pilot = lab.recorded[0]
    bench = Bench(
        settings=Settings(**settings),
        dialogue=lab.dialogue,
        store=None,
        machine=Machine.model_validate(facts["machine"]),
        model=Model(
            (Path("m.gguf"),), facts["metadata"], [Tensor(*each) for each in facts["tensors"]]
        ),
        builds=[BUILD],
        drafts=[],
        workload=load_workload(
            str(write_requests(Path("w.jsonl"), pilot.setup.context // 4, 128, 6))
        ),
        skipped=frozenset({"ngram", "draft", "draft_heads"}),
        subject=SimpleNamespace(start=pilot.setup),
        in_use=None,
        users_own=pilot.setup,
    )
    vars(bench)["bandwidth"] = facts["bandwidth"]
    run = SimpleNamespace(earlier_steps=list, add_step=lambda step: None)
    ledger, policy = Ledger(lab, run), policy_after(bench, pilot, "unknown")
    ledger.limit_seconds = policy.limit_seconds
    placer = placer_for(bench, lab)
    return SimpleNamespace(
        findings=search(bench, ledger, policy, pilot, placer), ledger=ledger, lab=lab, placer=placer
    )
