"""A working day of a coding agent, through the real clients, beside bare llama-server and a peer.

python benchmarks/workday.py [--engine ENGINE] [--hearth PROGRAM] [--tuned HOME]

Three conversations share a system prompt, and grow past 6,000 tokens. The user works on
each in turn, and the server is restarted twice. Every server gets the same questions. Its own
answers go back into the history, as an agent's do.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import anthropic
import httpx
import openai
from models import smollm

from inferenceos.engines.installed import open_build
from inferenceos.engines.process import free_port
from inferenceos.measure.workloads.documents import document
from inferenceos.settings import Settings
from inferenceos.store.prompt_files import all_snapshots, prompts_dir

CONTEXT, ANSWER_TOKENS, PAUSE_SECONDS = 8192, 16, 1.0
SYSTEM = f"You are a careful assistant with tools.\n{document('rules', 11_000)}"
APIS = ("chat", "messages", "responses")
# The characters that each turn adds, in each sitting. After a restart, the first turn is short.
SITTINGS = ((4000, 2500, 100), (100, 4500, 100), (100, 4800, 100))


def text_of(event):
    if choices := getattr(event, "choices", None):
        return choices[0].delta.content or ""
    delta = getattr(event, "delta", "")
    return delta if isinstance(delta, str) else getattr(delta, "text", "")


def ask(api, url, key, system, turns):
    """Return the seconds to the first token, and the answer."""
    limit = ANSWER_TOKENS
    if api == "messages":
        create = anthropic.Anthropic(base_url=url, api_key=key, timeout=900).messages.create
        fields = {"system": system, "messages": turns, "max_tokens": limit}
    elif api == "responses":
        create = openai.OpenAI(base_url=f"{url}/v1", api_key=key, timeout=900).responses.create
        items = [{"type": "message", **turn} for turn in turns]  # The bare engine needs the type.
        fields = {"instructions": system, "input": items, "max_output_tokens": limit}
    else:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, timeout=900)
        create = client.chat.completions.create
        fields = {"messages": [{"role": "system", "content": system}, *turns], "max_tokens": limit}
    sent_at = time.perf_counter()
    # Each API's first event comes with the first token.
    events = create(model="m", stream=True, extra_body={"temperature": 0}, **fields)
    arrivals, texts = zip(*((time.perf_counter(), text_of(each)) for each in events), strict=True)
    return arrivals[0] - sent_at, "".join(texts)


@contextlib.contextmanager
def process(command, **options):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as running:
        try:
            yield running
        finally:
            running.send_signal(signal.SIGINT)


def wait_until_healthy(url):
    while True:
        with contextlib.suppress(httpx.HTTPError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return url
        time.sleep(0.05)


@contextlib.contextmanager
def bare(given, _folder, *flags):
    command = [
        given.program,
        "-m",
        given.model,
        "-c",
        str(CONTEXT),
        "--port",
        str(port := free_port()),
    ]
    with process([*command, *flags], stdout=subprocess.DEVNULL):
        yield wait_until_healthy(f"http://127.0.0.1:{port}"), "none"


@contextlib.contextmanager
def hearth(given, folder):
    with bare(given, folder, "--parallel", "1", "--slot-save-path", folder) as (upstream, key):
        command = [given.hearth, "serve", "--upstream", upstream, "--cache-dir", folder]
        with process([*command, "--port", str(port := free_port())], stdout=subprocess.DEVNULL):
            yield wait_until_healthy(f"http://127.0.0.1:{port}"), key


@contextlib.contextmanager
def started(given, folder, is_tuned=False):
    command = [sys.executable, "-m", "inferenceos", "start", "--json", "--port", "0"]
    command += ["--prompt-cache", "--model", given.model, "--context", str(CONTEXT)]
    command += [] if is_tuned else ["--engine", given.program]
    environment = {**os.environ, "INFERENCEOS_HOME": folder}
    with process(command, env=environment, stdout=subprocess.PIPE) as start:
        ready = json.loads(start.stdout.readline())
        yield start, ready, Path(ready["key_file"]).read_text()


@contextlib.contextmanager
def ours(given, folder):
    with started(given, folder) as (_, ready, key):
        yield ready["url"], key


@contextlib.contextmanager
def tuned(given, _folder):
    with started(given, given.tuned, is_tuned=True) as (_, ready, key):
        yield ready["url"], key


def sitting(server, given, folder, histories, sizes):
    """Return the wait for each turn's first token, with the kind of turn."""
    waits = []
    with server(given, folder) as (url, key):
        for number, history in enumerate(histories):
            api = "chat" if server is hearth else APIS[number]  # The peer caches only that API.
            for turn, size in enumerate(sizes):
                kind = "resumed" if history and not turn else "cached" if size < 200 else "long"
                text = document(f"{number} {len(history)}", size)
                history.append({"role": "user", "content": f"{text}\nWhat comes next?"})
                seconds, answer = ask(api, url, key, SYSTEM, history)
                waits.append((kind, seconds))
                history.append({"role": "assistant", "content": answer})
                if len(history) == 2:  # Agents ask for a title after the first turn.
                    title = [{"role": "user", "content": text[:300]}]
                    waits.append(("title", ask(api, url, key, "Name this.", title)[0]))
                time.sleep(PAUSE_SECONDS)
    return waits


def compare(given):
    servers = {"llama-server": bare, "cache only": ours}
    if given.tuned:
        assert not all_snapshots(prompts_dir(Path(given.tuned))), "Run `cache clear` there first."
        servers["tuned, cache"] = tuned
    if given.hearth:
        servers["hearth"] = hearth
    with contextlib.ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in servers}
        histories, waits = {name: [[], [], []] for name in servers}, {name: [] for name in servers}
        for number, sizes in enumerate(SITTINGS):
            for name in list(servers)[:: -1 if number % 2 else 1]:
                waits[name] += sitting(servers[name], given, folders[name], histories[name], sizes)
    print("Seconds to the first token. Targets: resumed 10x sooner, a third of the total.")
    for name, each in waits.items():
        resumed, cached = ([s for k, s in each if k == kind] for kind in ("resumed", "cached"))
        print(
            f"{name:13} total {sum(s for _, s in each):6.1f}, of which "
            f"{sum(s for k, s in each if k == 'long'):.1f} for long new texts; "
            f"resumed {median(resumed):6.2f} "
            f"({min(resumed):.2f}-{max(resumed):.2f}); a short cached turn {median(cached):.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    parser.add_argument("--size", default="135M")
    parser.add_argument("--hearth", help="the program of hearth-llm")
    parser.add_argument("--tuned", help="a home with a tune of this model at this context")
    arguments = parser.parse_args()
    build = open_build(arguments.engine, Settings().cache_dir)
    arguments.program, arguments.model = build.program, str(smollm(arguments.size, "Q8_0", build))
    compare(arguments)
