"""Tunes a model as a user would, then times `start` from outside, beside the engines' defaults.

python benchmarks/served.py [--ollama PROGRAM] [--home FOLDER] [--hand-picked] SIZE QUANT

It needs the engines of `engine build` and `engine build --ik`. If the home already holds a tune,
that one is served. The prompts are in served_prompts.json, which no tune ever sees.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

from models import smollm

import inferenceos
from inferenceos.cards import launch_for
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Chat, Launch
from inferenceos.engines.attach import attach
from inferenceos.engines.installed import open_build
from inferenceos.measure.statistics import interval
from inferenceos.measure.trial import figures
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import ask
from inferenceos.models import open_model
from inferenceos.settings import Settings
from inferenceos.setup import Setup, changes_text

TARGETS = {"chat": 1.4, "edit": 2.5, "long": 1.5, "agent": 1.4}
WORST_REQUEST_TARGET, CONTEXT = 0.95, 4096
NGRAM = {"ngram": "simple:3:15"}
# The best flags that were found by trial for each class, as an engine and its settings.
HAND_PICKED = {
    "chat": [
        ("source", {"draft": "{}:3:0"}),
        ("ik", {"draft": "{}:3:0"}),
        ("ik", {"draft": "{}:3:0.6"}),
    ],
    "edit": [
        ("source", {"draft": "{}:3:0", "ngram": "simple:5:15"}),
        ("ik", NGRAM),
        ("ik", {"ngram": "simple:3:7"}),
        ("ik", {"draft": "{}:7:0.6", **NGRAM}),
    ],
    "long": [("ik", {})],
    "agent": [("ik", {})],
}
SETTLE_SECONDS = 0.3  # An engine's threads spin for a moment after each answer.


def tasks(rounds):
    """Yield each class's name with one task, which is a list of turns."""
    written = json.loads(Path(__file__).with_name("served_prompts.json").read_text())
    for name, tokens in (("chat", 96), ("edit", 160)):
        yield from ((name, [ask(text, tokens)]) for text in written[name][:rounds])
    for question in written["long"][:rounds]:
        yield "long", [ask(f"{document(question, 5000)}\n\n{question}", 32)]
    for steps in written["agent"][:rounds]:
        history, turns = [{"role": "system", "content": document(steps[0], 2500)}], []
        for step in steps:
            history.append({"role": "user", "content": f"{document(step, 160)}\n{step}"})
            turns.append(Chat(messages=tuple(history), max_tokens=32))
            history.append({"role": "assistant", "content": "I have made a note of that."})
        yield "agent", turns


def time_in_turn(endpoints, class_name, rounds):
    """Return the class's tasks, each as the contenders' seconds at the defaults' answer length."""
    timed, order = [], list(endpoints)
    for endpoint in endpoints.values():
        endpoint.chat(ask(document("warm-up", 160), 3))
    for turns in (turns for name, turns in tasks(rounds) if name == class_name):
        replies = {}
        for contender in order:
            replies[contender] = [endpoints[contender].chat(turn) for turn in turns]
            time.sleep(SETTLE_SECONDS)
        order.reverse()
        counts = replies["defaults"]
        timed.append({key: figures(each, counts).seconds for key, each in replies.items()})
    return timed


def print_gains(name, timed):
    """Compare each contender with the faster of the engines' defaults. Return the worst gain."""
    totals = {key: sum(each[key] for each in timed) for key in timed[0]}
    rival = min({"defaults", "ollama"} & totals.keys(), key=totals.get)
    print(f"{name}, against {rival} (target for start: {TARGETS[name]}x)")
    for key in sorted(totals.keys() - {rival}, key=totals.get):
        gains = [each[rival] / each[key] for each in timed]
        gain, each = interval(gains), " ".join(f"{value:.2f}" for value in gains)
        print(f"  {gain.estimate:.2f}x ({gain.low:.2f}-{gain.high:.2f}) {key}: {each}", flush=True)
    return min(each[rival] / each["start"] for each in timed)


def hand_picked(class_name, builds, model, draft):
    """Yield the name, build and launch of each setup that was picked for this class."""
    for engine, values in HAND_PICKED[class_name]:
        build = builds[engine]
        changes = {key: value.format(draft) for key, value in values.items()}
        changes |= {"repack": True} if engine == "ik" else {}
        setup = Setup(engine=build.program, context=CONTEXT).changed(changes)
        yield f"{engine} {changes_text(values)}", build, launch_for(setup, build, model, CONTEXT)


def run(given, home):
    settings = Settings()
    builds = {name: open_build(name, settings.cache_dir) for name in ("source", "ik")}
    model = open_model(smollm(given.size, given.quant, builds["source"]))
    draft = smollm("135M", "Q4_0", builds["source"])
    options = {"model": model.path, "home": home, "context": CONTEXT}
    if not any(Path(home).glob("reports/*-tune.json")):
        on_offer = {"draft": draft} if given.size != "135M" else {}
        engines = [build.program for build in builds.values()]
        tuned = inferenceos.tune(**options, **on_offer, engine=engines, yes=True)
        print(f"{tuned.outcome} in {tuned.seconds:.0f} s, {tuned.loads} loads: {tuned.reason}")
    rivals = {"defaults": builds["source"]}
    rivals |= {"ollama": open_build(given.ollama, settings.cache_dir)} if given.ollama else {}
    with contextlib.ExitStack() as stack:
        endpoints = {
            name: stack.enter_context(build.serve(Launch(model, CONTEXT), settings.timeouts))
            for name, build in rivals.items()
        }
        ready = stack.enter_context(inferenceos.serve(**options, port=0)).ready
        print(changes_text(ready.setup.values), flush=True)
        key = Path(ready.key_file).read_text()
        served = stack.enter_context(attach(ready.url, key, None, settings.timeouts, Dialogue()))
        endpoints["start"], worst = served.endpoint, []
        for class_name in TARGETS:
            picks = hand_picked(class_name, builds, model, draft) if given.hand_picked else ()
            with contextlib.ExitStack() as class_stack:
                picked = {
                    name: class_stack.enter_context(build.serve(launch, settings.timeouts))
                    for name, build, launch in picks
                }
                timed = time_in_turn(endpoints | picked, class_name, given.rounds)
            worst.append(print_gains(class_name, timed))
    print(f"The worst request: {min(worst):.2f}x; target {WORST_REQUEST_TARGET}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("size", help="135M, 360M or 1.7B")
    parser.add_argument("quant", help="such as Q4_K_M")
    parser.add_argument("--ollama", metavar="PROGRAM")
    parser.add_argument("--home", help="keep the tune in this folder")
    parser.add_argument("--hand-picked", action="store_true", help="add each class's best flags")
    parser.add_argument("--rounds", type=int, default=6, help="at most this many prompts a class")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(arguments, arguments.home or folder)
