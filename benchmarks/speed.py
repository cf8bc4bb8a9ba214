"""Tunes each case in an empty home, then times the result beside its rivals.

python benchmarks/speed.py [--ollama PROGRAM] [--random] [--optimus PROGRAM] [CASE ...]
"""

import argparse
import tempfile
import time
from functools import partial
from typing import NamedTuple

import rivals
from interleave import interleave, print_gains
from models import smollm

import inferenceos
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Launch
from inferenceos.engines.installed import open_build
from inferenceos.measure.workloads.builtin import BUILT_IN
from inferenceos.measure.workloads.workload import Workload
from inferenceos.settings import Settings, load_settings
from inferenceos.setup import changes_text
from inferenceos.workflows.job import open_job


class Case(NamedTuple):
    model: tuple[str, str]
    workload: str
    target: str
    draft: tuple[str, str] | None = None


CASES = {
    "135M-mixed": Case(("135M", "Q8_0"), "mixed", "tune in 180 s"),
    "360M-edit": Case(("360M", "Q8_0"), "edit", "generation 2x; tune in 300 s"),
    "360M-mixed": Case(
        ("360M", "Q8_0"), "mixed", "edit request 1.4x, no class slower; tune in 300 s"
    ),
    "1.7B-edit": Case(
        ("1.7B", "Q4_K_M"), "edit", "generation 3x, request 2.5x; tune in 900 s", ("135M", "Q4_0")
    ),
    "1.7B-chat": Case(
        ("1.7B", "Q4_K_M"), "chat", "generation 1.4x; tune in 900 s", ("135M", "Q4_0")
    ),
}


def run(name, arguments):
    case, build = CASES[name], open_build(arguments.engine, Settings().cache_dir)
    model = smollm(*case.model, build)
    options = {"model": model, "engine": [build.program], "workload": case.workload}
    options |= {"draft": smollm(*case.draft, build)} if case.draft else {"skip": ["draft"]}
    with tempfile.TemporaryDirectory() as home:
        tuned = inferenceos.tune(**options, home=arguments.home or home)
        print(
            f"{name} (target: {case.target})\n  {tuned.outcome} in {tuned.seconds:.0f} s, "
            f"{tuned.loads} loads: {tuned.reason}"
        )
        with (
            open_job(load_settings(**options, home=home), [], Dialogue()) as job,
            job.measuring("benchmark") as (runner, _),
        ):
            setups = {"defaults": job.start, "tuned": tuned.setup}
            if arguments.random:
                setups["random"] = rivals.random_search(
                    job, runner, job.inputs.workload, tuned.seconds
                )
            if arguments.optimus:
                started = time.monotonic()
                setups["optimus"] = rivals.optimus(arguments.optimus, job)
                print(f"  llama-optimus took {time.monotonic() - started:.0f} s")
            for key, setup in list(setups.items())[1:]:
                print(f"  {key}: {changes_text(setup.changes_from(job.start)) or 'no change'}")
            loaders = {key: partial(runner.load, setup) for key, setup in setups.items()}
            if arguments.ollama:
                ollama = open_build(arguments.ollama, Settings().cache_dir)
                launch = Launch(job.inputs.model, job.start.context)
                loaders["ollama"] = partial(ollama.serve, launch, job.settings.timeouts)
            groups = _groups(case.workload)
            classes = tuple(each for group in groups for each in BUILT_IN[group].classes)
            if not arguments.blocks or (len(setups) == 2 and tuned.setup == job.start):
                return
            results = interleave(loaders, Workload(name, classes), arguments.blocks)
    names = {group: [each.name for each in BUILT_IN[group].classes] for group in groups}
    print_gains(results, ("defaults", "ollama"), names)


def _groups(workload):
    """A mixed tune is checked on each workload at its full size."""
    return ("chat", "edit", "long", "agent") if workload == "mixed" else (workload,)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--engine", default="source")
    parser.add_argument("--ollama", metavar="PROGRAM")
    parser.add_argument("--optimus", metavar="PROGRAM")
    parser.add_argument("--random", action="store_true", help="add an equal-time random search")
    parser.add_argument("--blocks", type=int, default=7)
    parser.add_argument("--home", help="keep the tunes' trials and reports in this folder")
    given = parser.parse_args()
    for each in given.cases or CASES:
        run(each, given)
