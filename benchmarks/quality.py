"""Calibrates the quality gate: it must accept rounding, and reject harm.

python benchmarks/quality.py --engine source [--size 360M] [--quant Q8_0]
"""

import argparse
import tempfile

from models import smollm

from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.measure.quality import Gate
from inferenceos.settings import Settings, load_settings
from inferenceos.tuning.pilot import PILOT, pace_of
from inferenceos.workflows.job import open_job

# The change, any flags beside it, and whether it should pass.
CHANGES = {
    "flash attention off": ({"flash_attention": False}, (), True),
    "q8_0 cache": ({"kv_type": "q8_0"}, (), True),
    "speculation": ({"ngram": "simple:3:15"}, (), True),
    "q4_0 cache": ({"kv_type": "q4_0"}, (), False),
    "wrong rotary base": ({}, ("--rope-freq-base", "10000"), False),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    parser.add_argument("--size", default="360M")
    parser.add_argument("--quant", default="Q8_0")
    parser.add_argument("--model", help="a GGUF file, in place of a SmolLM2")
    given = parser.parse_args()
    build = open_build(given.engine, Settings().cache_dir)
    options = {
        "model": given.model or smollm(given.size, given.quant, build),
        "engine": [build.program],
    }
    with (
        tempfile.TemporaryDirectory() as home,
        open_job(load_settings(**options, home=home), [], Dialogue()) as job,
        job.measuring("benchmark") as (runner, _),
    ):
        gate = Gate(
            runner, job.start, pace_of(runner.try_trial(job.start, PILOT)), job.inputs.identity
        )
        for name, (values, flags, harmless) in CHANGES.items():
            quality = gate.judge(job.start.changed(values).model_copy(update={"flags": flags}))
            verdict = "as it should" if quality.passed == harmless else "WRONGLY"
            outcome = "accepted" if quality.passed else f"rejected ({quality.summary})"
            print(f"{name:20} {quality.divergence:.4f}  {outcome}, {verdict}", flush=True)
