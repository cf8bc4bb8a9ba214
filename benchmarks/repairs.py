"""The wait for a follow-up that defeats the engine's cache, with and without its repair.

python benchmarks/repairs.py [--engine ENGINE] TEMPLATE.jinja
"""

import argparse
import contextlib
import itertools
import tempfile
from pathlib import Path
from statistics import median

from models import smollm

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Chat
from inferenceos.engines.connection import Connection
from inferenceos.engines.installed import open_build
from inferenceos.engines.llamacpp.client import LlamaClient
from inferenceos.measure.workloads.documents import document
from inferenceos.settings import Settings, load_settings
from inferenceos.workflows.serve import serve

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": document(name, 300), "parameters": {}},
    }
    for name in ("edit", "read", "search")
]


def turns(repair):
    """Yield a growing conversation in which every follow-up has the fault."""
    history = [
        {"role": "system", "content": document("rules", 2000)},
        {"role": "user", "content": document(repair, 8000)},
    ]
    for number, shuffled in enumerate(itertools.permutations(TOOLS)):
        tools = list(shuffled) if repair == "tool-order" else TOOLS
        yield Chat(messages=tuple(history), max_tokens=2, options={"tools": tools})
        history.append({"role": "assistant", "content": "Noted."})
        if repair == "late-system":
            history.append({"role": "system", "content": f"The user has opened file {number}."})
        history.append({"role": "user", "content": "Go on."})


def run(repair, given):
    build = open_build(given.engine, Settings().cache_dir)
    options = {"model": smollm("135M", "Q8_0", build), "engine": [build.program], "context": 8192}
    with contextlib.ExitStack() as stack:
        clients = []
        for repairs in ([], [repair]):
            home = stack.enter_context(tempfile.TemporaryDirectory())
            settings = load_settings(**options, port=0, home=home, repair=repairs)
            flags = ["--jinja", "--chat-template-file", str(given.template)]
            ready = stack.enter_context(serve(settings, flags, Dialogue())).ready
            key = Path(ready.key_file).read_text()
            clients.append(LlamaClient(Connection(ready.url, key, 120)))
        _, *waits = (
            [each.chat(turn).first_token_seconds for each in clients] for turn in turns(repair)
        )
    before, after = map(median, zip(*waits, strict=True))
    print(f"{repair}: first token after {before:.2f} s without the repair, {after:.2f} s with it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("template", type=Path, help="a chat template that has tools")
    parser.add_argument("--engine", default="source")
    arguments = parser.parse_args()
    for name in ("tool-order", "late-system"):
        run(name, arguments)
