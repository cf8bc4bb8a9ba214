"""Commands that measure and search."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from inferenceos.cli.app import EVERYDAY, STEPS, UNATTENDED, Seconds, app
from inferenceos.cli.invocation import current
from inferenceos.cli.options import MeasureOptions, Output, SearchOptions
from inferenceos.errors import BadInput


@app.command(group=EVERYDAY, sort_key=0)
def tune(
    options: SearchOptions = SearchOptions(),
    *,
    time: Seconds = None,
    yes: bool = False,
    build_engine: bool = False,
    fetch_draft: bool = False,
    fresh: bool = False,
) -> None:
    """Find, confirm and save a faster setup.

    Put the llama-server flags that you use now after `--`.

    Parameters
    ----------
    time
        A limit for the search. Confirmation and the quality gate always finish.
    yes
        Save a confirmed setup without asking. It approves no compile, draft model or trade-off.
    build_engine
        Compile an engine if one is predicted to be faster than those here.
    fetch_draft
        Download a small relative of the model if it is predicted to pay as a draft model.
    fresh
        Search again even if nothing has changed since the last tune.
    """
    invocation, settings = current.get(), options.settings(time=time)
    from inferenceos.workflows.tune import tune

    invocation.finish(
        tune(settings, invocation.flags, invocation.terminal, yes, build_engine, fresh, fetch_draft)
    )


@app.command(group=STEPS)
def baseline(options: MeasureOptions = MeasureOptions()) -> None:
    """Time the current setup, and store that as its baseline."""
    invocation, settings = current.get(), options.settings()
    from inferenceos.workflows.baseline import baseline

    invocation.finish(baseline(settings, invocation.flags, invocation.terminal))


@app.command(group=STEPS)
def candidates(options: SearchOptions = SearchOptions()) -> None:
    """Rank what a tune would try by benefit, cost and risk. Loads no model."""
    invocation, settings = current.get(), options.settings()
    from inferenceos.workflows.candidates import candidates

    invocation.finish(candidates(settings, invocation.flags, invocation.terminal))


@app.command(group=STEPS)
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
    invocation, settings = current.get(), options.settings()
    if unpaired := next((each for each in values if "=" not in each), None):
        raise BadInput(f"--set takes NAME=VALUE, such as threads=4, and got {unpaired!r}.")
    from inferenceos.workflows.experiment import experiment

    changes = dict(each.split("=", 1) for each in values)
    invocation.finish(experiment(settings, invocation.flags, invocation.terminal, changes))


@app.command(group=STEPS)
def optimization_policy(
    options: Output = Output(),
    *,
    model: str | None = None,
    effort: str | None = None,
    time: Seconds = None,
) -> None:
    """Show the time limit and the rules that a tune would run under.

    Parameters
    ----------
    model
        Use this model's last measurement to tell whether it has slowed down.
    effort
        quick, balanced (the default) or thorough.
    time
        A limit for the search.
    """
    invocation, settings = current.get(), options.settings(model=model, effort=effort, time=time)
    invocation.refuse_flags()
    from inferenceos.workflows.policy_in_force import policy_in_force

    invocation.finish(policy_in_force(settings, invocation.terminal))


@app.command(group=UNATTENDED, sort_key=0)
def optimize(
    options: SearchOptions = SearchOptions(),
    *,
    time: Seconds = None,
    yes: bool = False,
    output: Path | None = None,
    force: bool = False,
) -> None:
    """Diagnose and tune with no questions, and write a signed deployment.

    Parameters
    ----------
    time
        It tunes repeatedly, and starts no new tune after this long. Confirmation always finishes.
    yes
        Also save each confirmed setup, for `start`.
    output
        Where to write the deployment. Default: in InferenceOS's own folder.
    force
        Replace that file if it exists.
    """
    invocation, settings = current.get(), options.settings(time=time)
    from inferenceos.workflows.optimize import optimize

    invocation.finish(optimize(settings, invocation.flags, invocation.terminal, yes, output, force))
