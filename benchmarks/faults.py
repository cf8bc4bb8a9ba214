"""Stages real faults, and checks that `diagnose` names each. The limits need root on Linux.

python benchmarks/faults.py [--record FOLDER] [--healthy RUNS] [FAULT ...]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from models import smollm

from inferenceos.engines.installed import open_build
from inferenceos.machine.cgroups import enclosing_groups
from inferenceos.measure.workloads.documents import document
from inferenceos.settings import Settings
from inferenceos.units import MIB

EXPECTED = {
    "conda": "engine_missing_cpu_features",
    "threads": "too_many_threads",
    "quota": "too_many_threads",
    "half-quota": "cpu_quota",
    "memory": "paging",
    "neighbour": "cpu_contention",
    "clock": "prompt_cache_misses",
    "draft": "speculation_losing",
    "tiny-passes": "small_micro_batch",
}
ON_A_GPU = {"idle-gpu": "gpu_unused"}


@contextlib.contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def limited(controller, version_1, version_2):
    """Yields a command prefix that joins a new control group, inside our own."""
    group = enclosing_groups(Path("/"), controller)[0] / f"inferenceos-{os.getpid()}"
    group.mkdir()
    try:
        name, value = version_1 if (group / version_1[0]).exists() else version_2
        (group / name).write_text(str(value))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        time.sleep(0.5)
        group.rmdir()


def write_clocked_requests(path):
    """A client that puts the time before a long system prompt."""
    brief = document("brief", 2400)
    requests = [
        {
            "messages": [
                {"role": "system", "content": f"It is 10:{minute:02}. {brief}"},
                {"role": "user", "content": f"Is repair {minute} done?"},
            ],
            "max_tokens": 32,
        }
        for minute in range(6)
    ]
    path.write_text("\n".join(map(json.dumps, requests)))
    return path


def diagnose(fault, given, folder):
    build = open_build(given.engine, Settings().cache_dir)
    model, engine = given.model or smollm("360M", "Q8_0", build), build.program
    prefix, more = [], []
    with contextlib.ExitStack() as stack:
        if fault == "conda":
            engine = open_build(given.conda, Settings().cache_dir).program
        elif fault == "threads":
            more = ["--", "-t", "8"]
        elif fault in ("quota", "half-quota"):
            quota = 100_000 if fault == "quota" else 50_000
            limits = ("cpu.cfs_quota_us", quota), ("cpu.max", quota)
            prefix = stack.enter_context(limited("cpu", *limits))
            more = [] if fault == "quota" else ["--", "-t", "1"]
        elif fault == "memory":
            limits = ("memory.limit_in_bytes", 480 * MIB), ("memory.max", 480 * MIB)
            prefix = stack.enter_context(limited("memory", *limits))
            with model.open("rb") as file:  # Pages that are cached already count against no limit.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        elif fault == "neighbour":
            stack.enter_context(busy_neighbour())
        elif fault == "clock":
            more = ["--workload", write_clocked_requests(folder / "requests.jsonl")]
        elif fault == "draft":
            draft = smollm("135M", "Q8_0", build)
            more = ["--workload", "chat", "--", "-md", draft, "--spec-type", "draft-simple"]
            more += ["--spec-draft-n-max", "15", "--draft-p-min", "0"]
        elif fault == "tiny-passes":
            more = ["--", "-ub", "2"]
        elif fault == "idle-gpu":
            more = ["--", "-ngl", "0"]
        command = [*prefix, sys.executable, "-m", "inferenceos", "diagnose", "--json"]
        command += ["--model", model, "--engine", engine, *more]
        environment = {**os.environ, "INFERENCEOS_HOME": str(folder / "home")}
        started = time.monotonic()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout)
    costs = ", ".join(f"{f['id']} {f['cost'] or 0:.1f}x {f['basis']}" for f in result["findings"])
    verdict = "right" if result["primary"] == (EXPECTED | ON_A_GPU).get(fault) else "WRONG"
    shares = [
        f"{(result['speeds'][key] or 0) / top:.0%}" if (top := result["ceiling"][key]) else "-"
        for key in ("generating", "reading")
    ]
    print(f"{fault:12}{verdict} {time.monotonic() - started:3.0f} s  {' '.join(shares)}  {costs}")
    if spoiled := result["evidence"]["spoiled"]:
        print(f"  spoiled: {spoiled}")
    if given.record:
        seen = {**result["evidence"], "better_engine": None}
        seen["settings"].update({"draft": "draft.gguf"} if fault == "draft" else {})
        seen["usage"]["readings"] = []
        (given.record / f"{fault}.json").write_text(json.dumps(seen) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=", ".join(EXPECTED | ON_A_GPU))
    parser.add_argument("--engine", default="source")
    parser.add_argument("--model", type=Path, help="in place of the 360M")
    parser.add_argument("--conda", default="conda-9222")
    parser.add_argument("--healthy", type=int, default=10)
    parser.add_argument("--record", type=Path, help="a folder for the evidence, as test fixtures")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for each in [*(arguments.faults or EXPECTED), *["healthy"] * arguments.healthy]:
            diagnose(each, arguments, Path(temporary))
