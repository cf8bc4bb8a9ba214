"""Offers to compile an engine that is predicted to be faster than those that are installed."""

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build
from inferenceos.engines.installed import (
    build_engine,
    distinct,
    ik_may_be_faster,
    missing_features,
)
from inferenceos.errors import InferenceOSError
from inferenceos.machine import Machine
from inferenceos.resolve.given import Given


def with_compiled_engine(
    given: Given, machine: Machine, compile_without_asking: bool, dialogue: Dialogue
) -> list[Build]:
    """Return the builds, with at most one new one, since each compile takes minutes.

    That is llama.cpp if the present builds leave hardware unused, or else ik_llama.cpp.
    """
    builds, ik = given.builds, False
    mainline_builds = [build for build in builds if build.capabilities.is_mainline]
    if unused := _unused_hardware(mainline_builds, machine):
        dialogue.say(
            f"The engine {mainline_builds[0].name} does not use {unused}. One compiled for this "
            "machine is usually several times as fast, which no setting can match."
        )
    elif ik := (
        bool(mainline_builds)
        and (compile_without_asking or not given.request.engines)
        and ik_may_be_faster(builds, given.model, machine)
        and not any(build.devices() for build in mainline_builds)
    ):
        dialogue.say(
            "ik_llama.cpp, a fork of llama.cpp with other CPU kernels, is often 1.2 to 1.5 times "
            "as fast on a CPU. It would be raced against your engine."
        )
    else:
        if compile_without_asking:
            dialogue.say("No other engine is predicted to be faster here, so none is compiled.")
        return builds
    if compile_without_asking or dialogue.ask("Compile it now? It takes a few minutes."):
        try:
            return distinct([*builds, build_engine(given.cache, dialogue, ik=ik)])
        except InferenceOSError as error:
            dialogue.say(f"{error}\nThe tune goes on without that engine.")
            return builds
    command = "inferenceos engine build --ik" if ik else "inferenceos engine build"
    dialogue.say(f"To get it, add --build-engine, or run `{command}`.")
    return builds


def _unused_hardware(builds: list[Build], machine: Machine) -> str | None:
    """Name the instructions or the GPU that only a newly compiled build would use."""
    nvidia = [gpu.name for gpu in machine.gpus if gpu.runtime == "cuda"]
    if builds and all(missing_features(build, machine) for build in builds):
        return f"this CPU's {', '.join(missing_features(builds[0], machine)[:5])}"
    if builds and nvidia and not any(build.devices() for build in builds):
        # The compiler's module is slow to import.
        from inferenceos.engines.compile import cuda_compiler

        return f"the {nvidia[0]}" if cuda_compiler() else None
    return None
