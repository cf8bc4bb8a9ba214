"""Records a real search of the 135M on `edit`, which the tests replay with no engine.

python benchmarks/recording.py [--engine ENGINE] tests/fixtures/edit-135m.json.gz
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

from models import smollm

from inferenceos.cards import all_cards
from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.settings import Settings, load_settings
from inferenceos.tuning.gpu_placement import placer_for
from inferenceos.tuning.pilot import first_that_loads
from inferenceos.tuning.search import policy_from_pilot, search
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog
from inferenceos.workflows.job import open_job


def write_recording(job, trials, target):
    """A replay needs the machine, the model's header, and every trial."""
    inputs = job.inputs
    facts = {
        "machine": inputs.machine.model_dump(mode="json"),
        "bandwidth": inputs.bandwidth,
        "metadata": {k: v for k, v in inputs.model.metadata.items() if "tokenizer" not in k},
        "tensors": inputs.model.tensors,
        "trials": trials,
    }
    text = json.dumps(facts).replace(job.start.engine, "llama-server")
    target.write_bytes(gzip.compress(text.encode()))


class TranscriptJournal(list):
    """Unlike the store, it keeps the transcripts. They are of built-in prompts."""

    def add_trial(self, trial):
        fields = trial.model_dump(mode="json", exclude={"readings"})
        self.append({**fields, "transcripts": trial.transcripts})


def record_speculation_search(build, target):
    options = {"model": smollm("135M", "Q8_0", build), "engine": [build.program]}
    options |= {"workload": "edit", "skip": list(all_cards().keys() - {"ngram"})}
    with (
        tempfile.TemporaryDirectory() as home,
        open_job(load_settings(**options, home=home), [], Dialogue()) as job,
        job.measuring("benchmark") as (runner, run),
    ):
        runner.journal, inputs, search_log = TranscriptJournal(), job.inputs, SearchLog(runner, run)
        pilot = first_that_loads(inputs, search_log)
        policy = policy_from_pilot(inputs, pilot, "unknown")
        search_log.limit_seconds = policy.limit_seconds
        search(inputs, search_log, policy, pilot, placer_for(inputs, runner), SearchHints())
        write_recording(job, runner.journal, target)
    print(*search_log.steps, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", type=Path)
    parser.add_argument("--engine", default="source")
    given = parser.parse_args()
    record_speculation_search(open_build(given.engine, Settings().cache_dir), given.target)
