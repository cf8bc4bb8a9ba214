"""Offers to compile an engine when the installed builds do not use all of the hardware."""

from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.engines.installed import build_engine, distinct, missing_features
from inferenceos.machine import Machine


def with_compiled_engine(
    builds: list[Build], machine: Machine, cache: Path, wanted: bool, dialogue: Dialogue
) -> list[Build]:
    nvidia = [gpu.name for gpu in machine.gpus if gpu.runtime == "cuda"]
    # Only these builds could be replaced by a compiled one.
    replaceable = [build for build in builds if build.capabilities.can_be_compiled]
    if replaceable and all(missing_features(build, machine) for build in replaceable):
        unused = f"this CPU's {', '.join(missing_features(replaceable[0], machine)[:5])}"
    elif replaceable and nvidia and not any(build.devices() for build in replaceable):
        unused = f"the {nvidia[0]}"
    else:
        if wanted:
            dialogue.say("An engine here already uses this machine fully; none is compiled.")
        return builds
    dialogue.say(
        f"The engine {replaceable[0].name} does not use {unused}. One compiled for this machine is "
        "usually several times as fast, which no setting can match."
    )
    if wanted or dialogue.ask("Compile one now? It takes a few minutes."):
        return distinct([*builds, build_engine(cache, dialogue)])
    dialogue.say("To get it, add --build-engine, or run `inferenceos engine build`.")
    return builds
