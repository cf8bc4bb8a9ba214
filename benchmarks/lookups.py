"""Where n-gram lookups cost time on `long` and `agent`, beside a second load of the defaults.

python benchmarks/lookups.py [--engine source] [--blocks N]

`never` has lookups on, but needs a match so long that it never drafts.
"""

import argparse
import contextlib
import time

from models import smollm

from inferenceos.cards import launch_for
from inferenceos.engines.installed import open_build
from inferenceos.measure.statistics import interval
from inferenceos.measure.trial import figures
from inferenceos.measure.workloads.builtin import BUILT_IN
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import ask
from inferenceos.models import open_model
from inferenceos.settings import Settings
from inferenceos.setup import Setup

CONTEXT, SETTLE_SECONDS = 4096, 0.1
CONTENDERS = {
    "defaults": {},
    "defaults again": {},
    "never": {"ngram": "simple:64:64"},
    "simple:3:15": {"ngram": "simple:3:15"},
}
PARTS = {"first token": "first_token_seconds", "decode": "token_seconds", "request": "seconds"}


def run(engine, blocks):
    settings = Settings()
    build = open_build(engine, settings.cache_dir)
    model = open_model(smollm("135M", "Q8_0", build))
    classes = [each for each in BUILT_IN["mixed"].classes if each.name in ("long", "agent")]
    replies = {(each.name, name): [] for each in classes for name in CONTENDERS}
    for block in range(blocks):
        names = list(CONTENDERS)
        names = names[block % len(names) :] + names[: block % len(names)]
        with contextlib.ExitStack() as stack:
            servers = {}
            for name in names:
                setup = Setup(engine=build.program, context=CONTEXT).changed(CONTENDERS[name])
                launch = launch_for(setup, build, model, CONTEXT)
                servers[name] = stack.enter_context(build.serve(launch, settings.timeouts))
                servers[name].chat(ask(document("warm-up", 160), 3))
            for each in classes:
                for name, server in servers.items():
                    time.sleep(SETTLE_SECONDS)
                    replies[each.name, name].append(
                        list(map(server.chat, each.task("confirm", block)))
                    )
    for (class_name, name), tasks in replies.items():
        if name != "defaults":
            print(f"{class_name}, {name}: {summary(replies[class_name, 'defaults'], tasks)}")


def summary(defaults, tasks):
    pairs = [(figures(a), figures(b, a)) for a, b in zip(defaults, tasks, strict=True)]
    parts = []
    for label, field in PARTS.items():
        gain = interval([getattr(old, field) / getattr(new, field) for old, new in pairs])
        parts.append(f"{label} {gain.estimate:.2f}x ({gain.low:.2f}-{gain.high:.2f})")
    drafted, accepted = (
        sum(getattr(reply, count) for task in tasks for reply in task)
        for count in ("drafted", "accepted")
    )
    return f"{', '.join(parts)}; {accepted} of {drafted} draft tokens accepted"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engine", default="source")
    parser.add_argument("--blocks", type=int, default=8)
    arguments = parser.parse_args()
    run(arguments.engine, arguments.blocks)
