"""Times each command that need not wait for a model, on small and large inputs.

python benchmarks/commands.py [--engine ENGINE]
"""

import argparse
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import profiles
from models import smollm

import inferenceos
from inferenceos.catalog.codec import file_form
from inferenceos.catalog.select import select
from inferenceos.diagnosis.others import ProcessCounter
from inferenceos.engines import Launch
from inferenceos.engines.installed import open_build
from inferenceos.measure.workloads.documents import document
from inferenceos.models import open_model
from inferenceos.settings import Settings

COMMAND = [sys.executable, "-m", "inferenceos"]


def timed(label, work, target=None, runs=5):
    seconds = []
    for _ in range(runs):
        started = time.perf_counter()
        seconds.append((work() or time.perf_counter()) - started)
    took = median(seconds) * 1000
    verdict = f"  (target {target}: {'met' if took < target else 'MISSED'})" if target else ""
    print(f"{label:58}{took:7.0f} ms{verdict}", flush=True)
    return took


def command(line, *more, target=None, label="", status=0, runs=5):
    def work():
        arguments = [*COMMAND, *line.split(), *map(str, more)]
        done = subprocess.run(arguments, capture_output=True, stdin=subprocess.DEVNULL)
        assert done.returncode == status, done.stderr

    timed(f"{line} {label}", work, target, runs)


def write_sparse_model(folder, shards=10):
    """100 GB, with a vocabulary of 150,000."""
    rows, width = 19_531, 25_600
    for shard in range(shards):
        path = folder / f"huge-{shard + 1:05}-of-{shards:05}.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_uint16("split.count", shards)
        if not shard:
            writer.add_block_count(10 * shards)
            writer.add_embedding_length(width)
            writer.add_head_count(200)
            writer.add_token_list([f"token{n}" for n in range(150_000)])
            writer.add_token_merges([f"a{n} b" for n in range(150_000)])
        for layer in range(10 * shard, 10 * shard + 10):
            name = f"blk.{layer}.ffn_up.weight"
            writer.add_tensor_info(name, (rows, width), np.dtype("float16"), 2 * rows * width)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        os.truncate(path, path.stat().st_size + 10 * 2 * rows * width + 4096)
    return path


def grow_store(home, trials=100_000):
    """Copies of the real tune, with their trials and steps."""
    with contextlib.closing(sqlite3.connect(home / "store.sqlite3")) as store, store:
        (first,) = store.execute("SELECT min(id) FROM runs WHERE kind = 'tune'").fetchone()
        (each,) = store.execute("SELECT count(*) FROM trials WHERE run = ?", [first]).fetchone()
        columns = "kind, started, model_digest, context, workload, subject, study, request, result"
        for _ in range(trials // each):
            run = store.execute(
                f"INSERT INTO runs SELECT NULL, {columns} FROM runs WHERE id = {first}"
            ).lastrowid
            store.execute(
                f"INSERT INTO trials SELECT NULL, {run}, purpose, body FROM trials WHERE run = "
                f"{first}"
            )
            store.execute(
                f"INSERT INTO steps SELECT NULL, {run}, family, body FROM steps WHERE run = {first}"
            )


def time_start(build, model, label):
    def bare():
        with build.serve(Launch(open_model(model), 4096), Settings().timeouts):
            return time.perf_counter()

    def ours():
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*COMMAND, "start", "--json", "--port", "0"], **quiet) as start:
            assert "url" in json.loads(start.stdout.readline())
            ready = time.perf_counter()
            start.terminate()
        return ready

    def from_python():
        with inferenceos.serve(port=0):
            return time.perf_counter()

    target = round(timed("the bare engine is ready", bare)) + 1000
    timed(f"start is ready {label}", ours, target)
    timed(f"inferenceos.serve is ready {label}", from_python, target)


def on_the_store(build, model, label):
    for line in ("knowledge", "export"):
        command(line, label=label, target=400)
    for line in ("report", "rollback", "optimization-policy", "knowledge --health"):
        command(line, label=label, runs=3)
    command("candidates --workload edit --model", model, label=label, runs=3)
    time_start(build, model, label)


def main(build, model, folder):
    home = folder / "home"
    os.environ.update(INFERENCEOS_HOME=str(home), INFERENCEOS_ENGINE=build.program)
    command("--help", target=150, runs=15)
    for line in ("tune --help", "engine list", "catalog check", "completion bash"):
        command(line)
    command("model-info --model", model, target=400)
    command("model-info --model", write_sparse_model(folder), label="100 GB split", target=400)
    many = profiles.catalog_of(*(profiles.profile(f"p{n}", 1 + n % 7) for n in range(512)))
    timed("selecting among 512 profiles", lambda: select(many, profiles.request()) and None, 50)
    (folder / "many.json").write_text(file_form(many))
    for line in ("catalog check", "catalog refresh"):
        command(line, folder / "many.json", label="512 profiles")
    command("catalog select --model", model, folder / "many.json", label="512 profiles", status=1)
    for line in ("profile", "verify --model", "baseline --model", "diagnose --model"):
        command(line, *[model] * line.endswith("--model"), runs=1)
    timed("inferenceos.diagnose", lambda: inferenceos.diagnose(model=model) and None, runs=1)
    options = {"model": model, "workload": "edit", "effort": "quick", "yes": True}
    timed("inferenceos.tune, quick", lambda: inferenceos.tune(**options) and None, runs=1)
    on_the_store(build, model, "(one tune)")
    grow_store(home)
    on_the_store(build, model, "(100,000 trials)")

    (library := home / "cache/models").mkdir(exist_ok=True)
    # Small enough to be drafts, so that each must be looked into.
    header = next(folder.glob("huge-00001*")).open("rb").read(8 << 20)
    (first := library / "0.gguf").write_bytes(header)
    for number in range(1, 500):
        os.link(first, library / f"{number}.gguf")
    command("candidates --model", model, label="500 models", runs=3)
    lines = (json.dumps({"prompt": document(str(n), 2000)}) for n in range(24_000))
    (folder / "large.jsonl").write_text("\n".join(lines))
    command(
        "candidates --model",
        model,
        "--workload",
        folder / "large.jsonl",
        label="50 MB workload",
        runs=3,
    )
    sleepers = [subprocess.Popen(["sleep", "600"]) for _ in range(2000)]
    try:
        counter = ProcessCounter(())
        timed("one count of 2,000 processes", lambda: counter.count() and None)
        command("external --duration 3 --model", model, label="2,000 processes", runs=1)
    finally:
        for sleeper in sleepers:
            sleeper.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    engine = open_build(parser.parse_args().engine, Settings().cache_dir)
    real_model = smollm("135M", "Q8_0", engine)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        main(engine, real_model, Path(temporary))
