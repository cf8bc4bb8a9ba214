"""Kills a service during the prompt cache's saves and restores, and checks its next answers.

python benchmarks/cache_kills.py [--engine ENGINE] [--kills N]
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from models import smollm
from workday import started

from inferenceos.engines.installed import open_build
from inferenceos.measure.workloads.documents import document
from inferenceos.settings import Settings

NAMES = ("apple", "basket", "candle")
ROUNDING = 0.15  # A log-probability moves this much with how the prompt was split into batches.


def answer(ready, key, name, **more):
    """Return the next token, its log-probability, and whether the prompt was reused."""
    text = f"The password is {name}.\n{document(name, 1400)}\nWhat is the password?"
    turns = [{"role": "user", "content": text}, {"role": "assistant", "content": "The password is"}]
    body = {"messages": turns, "max_tokens": 1, "temperature": 0, "logprobs": True, **more}
    url, headers = f"{ready['url']}/v1/chat/completions", {"Authorization": f"Bearer {key}"}
    reply = httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False).json()
    top = reply["choices"][0]["logprobs"]["content"][0]
    return top["token"], top["logprob"], reply["timings"]["prompt_n"] < 30


def wait_for_state_file(folder, pid):
    """The engine's folder holds this file only while a save or a restore is under way."""
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        if any(Path(folder).glob(f"keys/{pid}-*.scratch/state")):
            return True
        time.sleep(0.0005)
    return False


def run(given, folder):
    rng, wrong, restored, hits = random.Random(0), 0, 0, 0
    with started(given, folder) as (_, ready, key):
        cold = {name: answer(ready, key, name, cache_prompt=False) for name in NAMES}
    for number in range(given.kills):
        with started(given, folder) as (start, ready, key), ThreadPoolExecutor(1) as pool:
            name, other = rng.sample(NAMES, 2)
            token, logprob, was_reused = answer(ready, key, name)
            wrong += token != cold[name][0] or abs(logprob - cold[name][1]) > ROUNDING
            restored += was_reused
            # A stored conversation causes a restore, and a new one a save.
            pool.submit(answer, ready, key, other if number % 2 else f"new {number}")
            hits += wait_for_state_file(folder, start.pid)
            time.sleep(rng.random() * 0.004)
            psutil.Process(rng.choice([start.pid, ready["engine_pid"]])).kill()
            time.sleep(0.1)
            start.kill()
    print(
        f"{given.kills} kills, {hits} as a save or restore began. Every start finished. "
        f"Of the answers after them, {restored} came from the disk and {wrong} were wrong."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    parser.add_argument("--kills", type=int, default=100)
    arguments = parser.parse_args()
    build = open_build(arguments.engine, Settings().cache_dir)
    arguments.program, arguments.model = build.program, str(smollm("135M", "Q8_0", build))
    with tempfile.TemporaryDirectory() as temporary:
        run(arguments, temporary)
