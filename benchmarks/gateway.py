"""`start` against the bare engine behind it, request by request.

python benchmarks/gateway.py [--engine ENGINE] [--requests N] [--prompt-cache]
"""

import argparse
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


def run(given, home):
    build = open_build(given.engine, Settings().cache_dir)
    command = [sys.executable, "-m", "inferenceos", "start", "--json", "--port", "0"]
    command += ["--engine", build.program, "--model", smollm(given.size, "Q8_0", build)]
    command += ["--prompt-cache", "--context", "8192"] * given.prompt_cache
    environment = {**os.environ, "INFERENCEOS_HOME": home}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as start:
        try:
            ready = json.loads(start.stdout.readline())
            ours, engine = psutil.Process(start.pid), psutil.Process(ready["engine_pid"])
            bare = f"http://127.0.0.1:{engine.cmdline()[-1]}", engine.environ()["LLAMA_API_KEY"]
            through = ready["url"], Path(ready["key_file"]).read_text()
            clients = [LlamaClient(Connection(*each, 60)) for each in (bare, through)]
            if given.prompt_cache:
                print_cached_turns(clients)
            short, long = (ask("Tell a story.", count, ignore_eos=True) for count in (1, 64))
            delays = [
                b.first_token_seconds - a.first_token_seconds for a, b in pairs(clients, short, 300)
            ]
            print(f"first token: {median(delays) * 1000:+.2f} ms (target: under 2)")
            share = interval(
                [a.token_seconds / b.token_seconds for a, b in pairs(clients, long, 40)]
            )
            print(
                f"throughput: {share.estimate:.1%} ({share.low:.1%}-{share.high:.1%}; target 98%)"
            )
            watching = [*command[:3], "monitor", "--duration", "25"]
            with subprocess.Popen(watching, env=environment, stdout=subprocess.DEVNULL) as monitor:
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
                f"MiB over {given.requests} requests: {', '.join(sizes)} (target: flat, under "
                "100 MB)"
            )
        finally:
            start.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    parser.add_argument("--size", default="135M")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--prompt-cache", action="store_true")
    with tempfile.TemporaryDirectory() as temporary:
        run(parser.parse_args(), temporary)
