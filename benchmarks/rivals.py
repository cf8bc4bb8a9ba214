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
from inferenceos.tuning.offers import offered_changes


def random_search(job, runner, workload, seconds):
    """Draws from the values that our own cards offer, and keeps whatever scored best."""
    rng, plan, until = random.Random(0), plan_for(workload, "search", 1), time.monotonic() + seconds
    first = runner.try_trial(job.start, plan)
    situation, values = job.inputs.situation(job.start, first.loaded, 4096), {}
    skipped = job.inputs.options.skipped_cards
    for chosen_by in (ChosenBy.RACE, ChosenBy.SIMULATION):
        for card, offer, _ in offered_changes(situation, skipped, chosen_by).changes:
            values.setdefault(card.id, []).append(offer.value)
    trials = [first]
    while time.monotonic() < until:
        drawn = {key: rng.choice(each) for key, each in values.items() if rng.random() < 0.5}
        trials.append(
            runner.try_trial(supported_part(job.start.changed(drawn), situation.build)[0], plan)
        )
    scored = (trial for trial in trials if not trial.failure)
    return min(
        scored,
        key=lambda t: cost(t, figures_by_class(t, lengths_from=first), workload.weights, "speed"),
    ).setup


def optimus(program, job):
    """Its recommendation, with its own defaults. It needs llama-bench beside the server."""
    command = [
        program,
        "--llama-bin",
        Path(job.start.engine).parent,
        "--model",
        job.inputs.model.path,
    ]
    with tempfile.TemporaryDirectory() as folder:
        said = subprocess.run(
            command, capture_output=True, text=True, check=True, cwd=folder
        ).stdout
    line = re.findall(r"llama-server --model.*", said)[-1]
    flags = {"threads": "-t", "batch": "--batch-size", "micro_batch": "--ubatch-size"}
    asked = {key: int(re.search(rf" {flag} (\d+)", line)[1]) for key, flag in flags.items()}
    # The engine silently caps a batch at the context, and a micro-batch at the batch.
    values = {key: min(value, asked["batch"], job.start.context) for key, value in asked.items()}
    # It writes a bare --flash-attn, which current builds refuse, to mean on.
    return job.start.changed(
        {**values, "flash_attention": True if "--flash-attn" in line else None}
    )
