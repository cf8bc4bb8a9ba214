"""`start` against the bare engine behind it, request by request.

python benchmarks/gateway.py [--engine ENGINE] [--requests N] [--prompt-cache]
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
from statistics import median

import psutil
from models import smollm

from inferenceos.engines import Chat
from inferenceos.engines.connection import Connection
from inferenceos.engines.installed import open_build
from inferenceos.engines.llamacpp.client import LlamaClient
from inferenceos.machine.usage import cpu_seconds
from inferenceos.measure.statistics import interval
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import ask
from inferenceos.settings import Settings
from inferenceos.units import MIB


def pairs(clients, request, count):
    rounds = []
    for number in range(count):
        step = -1 if number % 2 else 1
        rounds.append([client.chat(request) for client in clients[::step]][::step])
    return rounds


def print_cached_turns(clients):
    """The two clients take turns in one conversation, which adds the same text each time."""
    history, times = [{"role": "user", "content": document("long", 24_000)}], ([], [])
    for number in range(2 + 80):
        which = (number + number // 2) % 2
        reply = clients[which].chat(Chat(messages=tuple(history), max_tokens=2))
        times[which].append(reply.first_token_seconds)
        history += [
            {"role": "assistant", "content": "Noted."},
            {"role": "user", "content": "Go on."},
        ]
    ratio = interval([ours / bare for bare, ours in zip(*times, strict=True)][1:])
    print(
        f"a cached turn of {median(times[0]):.2f} s, at up to {reply.prompt_tokens} tokens: "
        f"{ratio.estimate - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}; target 3%)"
    )


def print_throughputs(clients_by_name):
    """The services take turns, so that a drift in the machine's speed affects them alike."""
    request, shares = ask("Tell a story.", 64, ignore_eos=True), {}
    for _ in range(30):
        for name, clients in clients_by_name.items():
            ratios = [a.token_seconds / b.token_seconds for a, b in pairs(clients, request, 2)]
            shares.setdefault(name, []).extend(ratios)
    for name, ratios in shares.items():
        share = interval(ratios)
        print(f"{name}: {share.estimate:.1%} ({share.low:.1%}-{share.high:.1%}; target 98%)")


@contextlib.contextmanager
def service(given, *options):
    """Yield `start`'s process, and a client each for its bare engine and for its gateway."""
    build = open_build(given.engine, Settings().cache_dir)
    command = [sys.executable, "-m", "inferenceos", "start", "--json", "--port", "0"]
    command += ["--engine", build.program, "--model", smollm(given.size, "Q8_0", build)]
    with tempfile.TemporaryDirectory() as home:
        environment = {**os.environ, "INFERENCEOS_HOME": home}
        with subprocess.Popen(
            [*command, *options], env=environment, stdout=subprocess.PIPE
        ) as start:
            try:
                ready = json.loads(start.stdout.readline())
                engine = psutil.Process(ready["engine_pid"])
                bare = f"http://127.0.0.1:{engine.cmdline()[-1]}", engine.environ()["LLAMA_API_KEY"]
                through = ready["url"], Path(ready["key_file"]).read_text()
                clients = [LlamaClient(Connection(*each, 60)) for each in (bare, through)]
                yield psutil.Process(start.pid), clients
            finally:
                start.terminate()


def run(given):
    context = ["--context", "8192"] * given.prompt_cache
    with service(given, *context, *["--prompt-cache"] * given.prompt_cache) as (ours, clients):
        if given.prompt_cache:
            print_cached_turns(clients)
            with service(given, *context) as (_, others):
                print_throughputs({"throughput": clients, "throughput without the cache": others})
        else:
            print_throughputs({"throughput": clients})
        short = ask("Tell a story.", 1, ignore_eos=True)
        delays = [
            b.first_token_seconds - a.first_token_seconds for a, b in pairs(clients, short, 300)
        ]
        print(f"first token: {median(delays) * 1000:+.2f} ms (target: under 2)")
        watching = [sys.executable, "-m", "inferenceos", "monitor", "--duration", "25"]
        with subprocess.Popen(watching, env=ours.environ(), stdout=subprocess.DEVNULL) as monitor:
            time.sleep(3)
            both = [ours, psutil.Process(monitor.pid)]
            before = cpu_seconds(both)
            time.sleep(20)
            load = (cpu_seconds(both) - before) / 20
        print(f"monitor and an idle service: {load:.2%} of a core (target: under 1%)")
        sizes = []
        for _ in range(4 * bool(given.requests)):
            for _ in range(given.requests // 4):
                clients[1].chat(short)
            sizes.append(f"{ours.memory_info().rss / MIB:.1f}")
        print(
            f"MiB over {given.requests} requests: {', '.join(sizes)} (target: flat, under 100 MB)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    parser.add_argument("--size", default="135M")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--prompt-cache", action="store_true")
    run(parser.parse_args())
