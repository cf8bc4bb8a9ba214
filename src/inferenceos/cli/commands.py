"""The commands. Each imports its work when it runs, so that `--help` stays quick."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Group, Parameter

from inferenceos.cli.invocation import current
from inferenceos.cli.options import (
    MeasureOptions,
    ModelOptions,
    Output,
    SearchOptions,
    ServeOptions,
)
from inferenceos.errors import BadInput

if TYPE_CHECKING:
    from inferenceos.engines import Build

_EVERYDAY, _STEPS = Group("Everyday", sort_key=0), Group("Single steps", sort_key=1)

app = App(
    name="inferenceos",
    help="Makes a local LLM faster on this machine, and proves the gain.",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)
engine = App(name="engine", help="List, install or compile engines.", group=_EVERYDAY, sort_key=5)
app.command(engine)


@app.command(group=_EVERYDAY, sort_key=0)
def tune(
    options: SearchOptions = SearchOptions(),
    *,
    time: Annotated[float | None, Parameter(metavar="SECONDS")] = None,
    yes: bool = False,
    build_engine: bool = False,
    fresh: bool = False,
) -> None:
    """Find, confirm and save a faster setup.

    Put the llama-server flags that you use now after `--`.

    Parameters
    ----------
    time
        A limit for the search. Confirmation and the quality gate always finish.
    yes
        Save a confirmed setup without asking. It never compiles, nor takes a trade-off.
    build_engine
        Compile an engine if those here do not use this CPU's instructions.
    fresh
        Search again even if nothing has changed since the last tune.
    """
    run, settings = current.get(), options.settings(time=time)
    from inferenceos.tuning.tune import tune

    run.finish(tune(settings, run.flags, run.terminal, yes, build_engine, fresh))


@app.command(group=_EVERYDAY, sort_key=1)
def start(options: ServeOptions = ServeOptions()) -> None:
    """Serve the saved setup to OpenAI clients, until Ctrl+C."""
    run, settings = current.get(), options.settings()
    from inferenceos.serving.serve import serve

    with (
        serve(settings, run.flags, run.terminal) as service,
        contextlib.suppress(KeyboardInterrupt),
    ):
        run.finish(service.ready, one_line=True)
        service.wait()
    if service.clean_shutdown:
        run.terminal.say("Stopped. The shutdown was clean.")
    else:
        run.terminal.say("Stopped. The shutdown was not clean: the engine crashed or was killed.")
        run.exit_status = 1


@engine.command(name="list")
def list_engines(options: Output = Output()) -> None:
    """Show the engines on this machine."""
    run = current.get()
    from inferenceos.engines.installed import known_builds

    _show_engines(known_builds(options.settings(), run.terminal))


@engine.command(name="install")
def install_engine(options: Output = Output(), *, conda: str | None = None) -> None:
    """Install the official release for this machine, or else conda-forge's build.

    Parameters
    ----------
    conda
        Install this version from conda-forge instead, such as 9222.
    """
    from inferenceos.engines.installed import install_engine
    from inferenceos.machine import describe_machine

    settings = options.settings()
    _show_engines([install_engine(settings, describe_machine(), current.get().terminal, conda)])


@engine.command(name="build")
def build_engine(options: Output = Output(), *, source: Path | None = None) -> None:
    """Compile an engine for this machine's CPU, and for CUDA if the toolkit is here.

    Parameters
    ----------
    source
        A llama.cpp source tree to use in place of the pinned one.
    """
    from inferenceos.engines.installed import build_engine

    _show_engines([build_engine(options.settings(), current.get().terminal, source)])


def _show_engines(builds: "list[Build]") -> None:
    from inferenceos.machine import describe_machine
    from inferenceos.tuning.profile import describe_engines

    current.get().finish(describe_engines(builds, describe_machine()))


@app.command(group=_STEPS)
def profile(options: Output = Output(), *, engine: list[str] | None = None) -> None:
    """Describe this machine, and what each engine sees of it.

    Parameters
    ----------
    engine
        Describe only this engine. May be repeated.
    """
    run = current.get()
    run.refuse_flags()
    from inferenceos.tuning.profile import profile

    run.finish(profile(options.settings(engine=engine), run.terminal))


@app.command(group=_STEPS)
def model_info(options: ModelOptions = ModelOptions(), *, kv_type: str = "f16") -> None:
    """Describe a model and the memory that it needs, from its file alone.

    Parameters
    ----------
    kv_type
        The cache's number format, such as f16 (the default), q8_0 or q4_0.
    """
    run, settings = current.get(), options.settings()
    run.refuse_flags()
    from inferenceos.models.find import find_model, offer_model
    from inferenceos.models.info import describe_model

    cache, name = settings.cache_dir, settings.model
    model = find_model(name, cache, run.terminal) if name else offer_model(cache, run.terminal)
    run.finish(describe_model(model, settings.context, kv_type.lower()))


@app.command(group=_STEPS)
def baseline(options: MeasureOptions = MeasureOptions()) -> None:
    """Time the current setup, and store that as its baseline."""
    run, settings = current.get(), options.settings()
    from inferenceos.tuning.steps import baseline

    run.finish(baseline(settings, run.flags, run.terminal))


@app.command(group=_STEPS)
def candidates(options: SearchOptions = SearchOptions()) -> None:
    """Rank what a tune would try by benefit, cost and risk. Loads no model."""
    run, settings = current.get(), options.settings()
    from inferenceos.tuning.candidates import candidates

    run.finish(candidates(settings, run.flags, run.terminal))


@app.command(group=_STEPS)
def experiment(
    options: MeasureOptions = MeasureOptions(),
    *,
    values: Annotated[list[str], Parameter(name="--set", metavar="NAME=VALUE")],
) -> None:
    """Compare one change with the current setup. Saves nothing.

    Parameters
    ----------
    values
        A card and its value, such as threads=4 or kv_type=q8_0. May be repeated.
    """
    run, settings = current.get(), options.settings()
    if unpaired := next((each for each in values if "=" not in each), None):
        raise BadInput(f"--set takes NAME=VALUE, such as threads=4, and got {unpaired!r}.")
    from inferenceos.tuning.steps import experiment

    changes = dict(each.split("=", 1) for each in values)
    run.finish(experiment(settings, run.flags, run.terminal, changes))


@app.command(group=_STEPS)
def optimization_policy(
    options: Output = Output(),
    *,
    model: str | None = None,
    effort: str | None = None,
    time: Annotated[float | None, Parameter(metavar="SECONDS")] = None,
) -> None:
    """Show the time limit and the rules that a tune would run under.

    Parameters
    ----------
    model
        Take the performance state from this model's last measurement.
    effort
        quick, balanced (the default) or thorough.
    time
        A limit for the search.
    """
    run, settings = current.get(), options.settings(model=model, effort=effort, time=time)
    run.refuse_flags()
    from inferenceos.tuning.rules import policy_in_force

    run.finish(policy_in_force(settings, run.terminal))
