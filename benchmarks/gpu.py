"""Placement against the engine's own fitting, on an NVIDIA GPU with most of its memory held.

python benchmarks/gpu.py [--free GIB] [--mixed] [--pairs N] [--record FOLDER] SHAPE ...
"""

import argparse
import contextlib
import ctypes
import json
import sqlite3
import tempfile
from pathlib import Path

from recording import write_recording
from shapes import SHAPES, write_requests, write_shape

from inferenceos.cards import has_explicit_placement
from inferenceos.cli.terminal import Terminal
from inferenceos.dialogue import Dialogue
from inferenceos.engines.installed import open_build
from inferenceos.measure.statistics import interval
from inferenceos.settings import Settings, load_settings
from inferenceos.setup import changes_text
from inferenceos.tuning.confirm import Confirmer
from inferenceos.tuning.gpu_placement import placer_for
from inferenceos.tuning.pilot import first_that_loads
from inferenceos.tuning.search import policy_from_pilot, search
from inferenceos.tuning.search_hints import SearchHints
from inferenceos.tuning.search_log import SearchLog
from inferenceos.units import GIB
from inferenceos.workflows.job import open_job
from inferenceos.workflows.tune import tune

TARGETS = {"moe": "request 4x, generation 0.97x, 4 min", "dense": "request 2.2x"}


def hold_all_but(free_bytes, holding):
    """Hold plain device memory, until the exit stack `holding` is closed."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total, pointer = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_uint64()
    statuses = [
        cuda.cuInit(0),
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        cuda.cuCtxSetCurrent(context),
        cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)),
    ]
    if free.value > free_bytes:
        held = ctypes.c_size_t(free.value - free_bytes)
        statuses.append(cuda.cuMemAlloc_v2(ctypes.byref(pointer), held))
        holding.callback(cuda.cuMemFree_v2, pointer)
    if any(statuses):
        raise SystemExit(f"CUDA refused: {statuses}")


def record(job, target):
    """What a replay of the search needs: the machine, the model's header, and every trial."""
    with contextlib.closing(sqlite3.connect(job.settings.data_dir / "store.sqlite3")) as store:
        rows = store.execute("SELECT body FROM trials WHERE run = 1 ORDER BY id")
        trials = [{**json.loads(body), "readings": []} for (body,) in rows]
    write_recording(job, trials, target)


def search_and_stress(settings, terminal, fixture):
    """The part of a tune that decides whether a setup is safe, without the long confirmation."""
    with open_job(settings, [], terminal) as job, job.measuring("benchmark") as (runner, entry):
        search_log, placer = SearchLog(runner, entry), placer_for(job.inputs, runner)
        pilot = first_that_loads(job.inputs, search_log)
        policy = policy_from_pilot(job.inputs, pilot, "unknown")
        search_log.limit_seconds = policy.limit_seconds
        found = search(job.inputs, search_log, policy, pilot, placer, SearchHints())
        confirmer = Confirmer(job.inputs, runner, policy, pilot, found, placer)
        for setup in found.finalists[:1]:
            for _ in range(3):
                verdict = confirmer.check_memory(setup)
                print(f"  {changes_text(dict(setup.settings))}: {verdict.stress or verdict.reason}")
                if not verdict.shortfall_bytes:
                    break
                setup = placer.fitted(setup, verdict.shortfall_bytes)
        print(f"  {found.gain_from_race:.2f}x in the search")
        if fixture:
            record(job, fixture)


def compare_generation(job, runner, tuned, pairs, holding):
    """Alternate answers to one cached prompt, since the host's speed drifts between loads.

    The defaults fit themselves to the memory that is free at their load. The held memory is then
    released, to make room for the tuned setup, whose placement is fixed.
    """
    request = job.inputs.workload.classes[0].task("confirm", 0)[0]
    with runner.load(job.start) as defaults:
        holding.close()
        with runner.load(tuned) as winner:
            servers, gains = [defaults, winner], []
            for server in servers:
                server.chat(request)
            for _ in range(pairs):
                seconds = [server.chat(request).token_seconds for server in servers]
                gains.append(seconds[servers.index(defaults)] / seconds[servers.index(winner)])
                servers.reverse()
    gain = interval(gains)
    print(f"Generation in {pairs} pairs: {gain.estimate:.2f}x ({gain.low:.2f}-{gain.high:.2f})")


def run(name, given, holding):
    build, folder = (
        open_build(given.engine, Settings().cache_dir),
        Settings().cache_dir / "benchmark" / name,
    )
    folder.mkdir(parents=True, exist_ok=True)
    model = folder / f"{name}.gguf"
    options = {
        "model": model if model.exists() else write_shape(SHAPES[name], model),
        "engine": [build.program],
        "effort": given.effort,
        # Random weights loop, which would flatter speculation.
        "skip": ["ngram", "draft", "draft_heads"],
    }
    if not given.mixed:
        options["workload"] = write_requests(folder / "requests.jsonl", given.prompt, 128)
        options["context"] = 4 * given.prompt
    target = "never slower" if given.mixed else TARGETS.get(name, "never slower")
    print(f"{name}, {given.free} GiB free (target: {target})")
    fixture = f"{name}-{given.free:g}.json.gz"
    with tempfile.TemporaryDirectory() as temporary:
        home = given.homes / name if given.homes else temporary
        settings, terminal = load_settings(**options, home=home), Terminal(results_to_stderr=False)
        if given.stress_only:
            search_and_stress(settings, terminal, given.record and given.record / fixture)
            return
        result = tune(settings, [], terminal)
        terminal.show(result)
        with (
            open_job(settings, [], Dialogue()) as job,
            job.measuring("benchmark") as (runner, _),
        ):
            if given.record:
                record(job, given.record / fixture)
            if given.pairs and has_explicit_placement(result.setup):
                compare_generation(job, runner, result.setup, given.pairs, holding)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--engine", default="source-cuda")
    parser.add_argument("--free", type=float, default=8, help="GiB; 0 holds nothing")
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--mixed", action="store_true", help="the default workload and context")
    parser.add_argument("--effort", default="balanced")
    parser.add_argument("--pairs", type=int, default=0, help="of answers, to compare generation")
    parser.add_argument("--record", type=Path, help="a folder for the trials, as test fixtures")
    parser.add_argument("--homes", type=Path, help="keep each tune's store, even if it is cut off")
    parser.add_argument("--stress-only", action="store_true", help="stop before confirmation")
    arguments = parser.parse_args()
    for each in arguments.shapes:
        with contextlib.ExitStack() as stack:
            if arguments.free:
                hold_all_but(round(arguments.free * GIB), stack)
            run(each, arguments, stack)
