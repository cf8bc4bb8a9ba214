"""Runs the search on trials that the benchmarks recorded, with no engine and no GPU.

It needs the `scripted` fixture, whose clock the recorded trials advance.
"""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

from shapes import write_requests

from inferenceos import clock
from inferenceos.dialogue import Dialogue
from inferenceos.engines.llamacpp.build import LlamaBuild
from inferenceos.machine import Machine
from inferenceos.measure.trial import Trial
from inferenceos.measure.workloads.file import load_workload
from inferenceos.models import Model
from inferenceos.models.header import Tensor
from inferenceos.settings import Settings
from inferenceos.tuning.gpu_placement import placer_for
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.tuning.search import policy_from_pilot, search
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog

BUILD = SimpleNamespace(
    kind="llamacpp",
    capabilities=LlamaBuild.capabilities,
    name="recorded",
    program="llama-server",
    cpu_features=("F16C",),
    flag=lambda *spellings: spellings[0],
    has_flag=lambda flag: True,
    flag_accepts=lambda flag, value: True,
    flag_takes_list=lambda flag: True,
    unknown_flag=lambda flags: None,
    reads_variable=lambda name: True,
)


class RecordedRunner:
    dialogue = Dialogue()

    def __init__(self, trials):
        self.recorded, self.asked = trials, []

    def estimate(self, setup):
        return next((t.estimate for t in self.recorded if t.estimate and t.setup == setup), None)

    def try_trial(self, setup, plan):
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


def replay(
    path,
    workload=None,
    skip=("ngram", "draft", "draft_heads"),
    edit=None,
    reviewed=None,
    **settings,
):
    """`edit` may change each recorded trial, and `reviewed` holds a catalog profile's settings.

    The default workload is that of the GPU runs.
    """
    facts = json.loads(gzip.decompress(Path(path).read_bytes()))
    trials = map(Trial.model_validate, facts["trials"])
    runner = RecordedRunner(list(map(edit, trials) if edit else trials))
    pilot = runner.recorded[0]
    requests = write_requests(Path("w.jsonl"), pilot.setup.context // 4, 128, 6)
    inputs = TuneInputs(
        machine=Machine.model_validate(facts["machine"]),
        model=Model(
            (Path("m.gguf"),), facts["metadata"], [Tensor(*each) for each in facts["tensors"]]
        ),
        model_digest="recorded",
        builds=[BUILD],
        drafts=[],
        workload=load_workload(workload or str(requests)),
        start=pilot.setup,
        users_own=pilot.setup,
        options=Settings(**settings, skip=skip).tune_options,
    )
    vars(inputs)["bandwidth_at"] = lambda _: facts["bandwidth"]
    run = SimpleNamespace(earlier_steps=list, add_step=lambda step: None)
    search_log, policy = SearchLog(runner, run), policy_from_pilot(inputs, pilot, "unknown")
    search_log.limit_seconds = policy.limit_seconds
    placer = placer_for(inputs, runner)
    hints = SearchHints(reviewed=reviewed and pilot.setup.changed(reviewed))
    result = search(inputs, search_log, policy, pilot, placer, hints)
    return SimpleNamespace(result=result, search_log=search_log, runner=runner, placer=placer)
