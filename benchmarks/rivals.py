"""What a tune is measured against: a random search, and llama-optimus."""

import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

from inferenceos.cards import ChosenBy, supported_part
from inferenceos.measure.plan import plan_for
from inferenceos.measure.trial import cost, figures_by_class
from inferenceos.tuning.options import options


def random_search(bench, lab, workload, seconds):
    """Draws from the values that our own cards offer, and keeps whatever scored best."""
    rng, plan, until = random.Random(0), plan_for(workload, "search", 1), time.monotonic() + seconds
    first = lab.trial(bench.start, plan)
    situation, values = bench.situation(bench.start, first.loaded, 4096), {}
    for chosen_by in (ChosenBy.RACE, ChosenBy.SIMULATION):
        for card, offer, _ in options(situation, bench.skipped, chosen_by, lambda *_: None):
            values.setdefault(card.id, []).append(offer.value)
    trials = [first]
    while time.monotonic() < until:
        drawn = {key: rng.choice(each) for key, each in values.items() if rng.random() < 0.5}
        trials.append(
            lab.trial(supported_part(bench.start.changed(drawn), situation.build)[0], plan)
        )
    scored = (trial for trial in trials if not trial.failure)
    return min(
        scored, key=lambda t: cost(t, figures_by_class(t, first), workload.weights, "speed")
    ).setup


def optimus(program, bench):
    """Its recommendation, with its own defaults. It needs llama-bench beside the server."""
    command = [program, "--llama-bin", Path(bench.start.engine).parent, "--model", bench.model.path]
    with tempfile.TemporaryDirectory() as folder:
        said = subprocess.run(
            command, capture_output=True, text=True, check=True, cwd=folder
        ).stdout
    line = re.findall(r"llama-server --model.*", said)[-1]
    flags = {"threads": "-t", "batch": "--batch-size", "micro_batch": "--ubatch-size"}
    asked = {key: int(re.search(rf" {flag} (\d+)", line)[1]) for key, flag in flags.items()}
    # The engine silently caps a batch at the context, and a micro-batch at the batch.
    values = {key: min(value, asked["batch"], bench.start.context) for key, value in asked.items()}
    # It writes a bare --flash-attn, which current builds refuse, to mean on.
    return bench.start.changed(
        {**values, "flash_attention": True if "--flash-attn" in line else None}
    )
