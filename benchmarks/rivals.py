"""What a tune is measured against: Ollama's defaults, a random search, and llama-optimus."""

import contextlib
import json
import os
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from inferenceos.cards import ChosenBy, supported_part
from inferenceos.engines import Reply
from inferenceos.engines.process import free_port, supervised
from inferenceos.measure.plan import plan_for
from inferenceos.measure.trial import cost, figures_by_class
from inferenceos.tuning.options import options

# SmolLM2's own template and default system prompt, so that both engines read the same tokens.
_MODELFILE = '''FROM {path}
TEMPLATE """{{{{- range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face
'''


class Ollama:
    def __init__(self, http):
        self._http = http

    @contextlib.contextmanager
    def fresh(self):
        yield self
        self._http.post("/api/generate", json={"model": "rival", "keep_alive": 0})

    def chat(self, request):
        body = {"model": "rival", "messages": request.messages}
        body["options"] = {**request.options, "num_predict": request.max_tokens, "num_ctx": 4096}
        started = time.perf_counter()
        with self._http.stream("POST", "/api/chat", json=body) as response:
            lines = [(time.perf_counter() - started, line) for line in response.iter_lines()]
        last = json.loads(lines[-1][1])
        return Reply(
            prompt_tokens=last["prompt_eval_count"],
            tokens=last["eval_count"],
            first_token_seconds=lines[0][0],
            seconds=lines[-1][0],
        )


@contextlib.contextmanager
def ollama(program, model):
    """A private Ollama with its own store; the user's is not touched."""
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as home:
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "OLLAMA_HOST": address,
            "OLLAMA_NO_CLOUD": "1",
        }
        Path(home, "Modelfile").write_text(_MODELFILE.format(path=model))
        create = [program, "create", "rival", "-f", f"{home}/Modelfile"]
        with supervised([program, "serve"], environment) as child:
            while "Listening" not in child.output and child.wait(0.1) is None:
                pass
            subprocess.run(create, env=environment, check=True, capture_output=True)
            with httpx.Client(base_url=f"http://{address}", timeout=600, trust_env=False) as http:
                yield Ollama(http)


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
