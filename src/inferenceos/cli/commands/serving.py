"""Commands that serve, monitor and roll back."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from inferenceos.cli.app import EVERYDAY, STEPS, UNATTENDED, Seconds, app
from inferenceos.cli.invocation import current
from inferenceos.cli.options import (
    Output,
    PortOptions,
    ServeOptions,
    TunedOptions,
)

if TYPE_CHECKING:
    from inferenceos.serving.service import Service


@app.command(group=EVERYDAY, sort_key=1)
def start(options: ServeOptions = ServeOptions(), *, record: Path | None = None) -> None:
    """Serve the saved setup to OpenAI clients, until Ctrl+C.

    Parameters
    ----------
    record
        Add the text of each chat request to this file, as a workload for `tune`.
    """
    run, settings = current.get(), options.settings()
    from inferenceos.workflows.serve import serve

    until_stopped(serve(settings, run.flags, run.terminal, record))


@app.command(group=UNATTENDED, sort_key=1)
def serve(options: PortOptions = PortOptions(), *, deployment: Path) -> None:
    """Serve exactly the setup in a deployment. Fail if it no longer matches.

    Parameters
    ----------
    deployment
        A file that `optimize` wrote.
    """
    run, settings = current.get(), options.settings()
    run.refuse_flags()
    from inferenceos.workflows.serve import serve_deployment

    until_stopped(serve_deployment(deployment, settings, run.terminal))


def until_stopped(serving: "contextlib.AbstractContextManager[Service]") -> None:
    run = current.get()
    with serving as service, contextlib.suppress(KeyboardInterrupt):
        run.finish(service.ready, one_line=True)
        service.wait()
    if service.clean_shutdown:
        run.terminal.say("Stopped. The shutdown was clean.")
    else:
        cause = "a private file remains" if service.leftovers else "the engine had to be killed"
        run.terminal.say(f"Stopped. The shutdown was not clean: {cause}.")
        run.exit_status = 1


@app.command(group=EVERYDAY, sort_key=3)
def monitor(
    options: ServeOptions = ServeOptions(), *, duration: Seconds = None, approval: str | None = None
) -> None:
    """Watch a running model's speed, and propose a change if it falls.

    Parameters
    ----------
    duration
        How long to watch. Default: until Ctrl+C.
    approval
        interactive (the default) or reject. Nothing is ever paused without a yes.
    """
    run, settings = current.get(), options.settings(duration=duration, approval=approval)
    from inferenceos.workflows.monitor import monitor

    run.finish(monitor(settings, run.flags, run.terminal))


@app.command(group=EVERYDAY, sort_key=4)
def rollback(options: TunedOptions = TunedOptions(), *, yes: bool = False) -> None:
    """Undo the last applied change, and check that the earlier setup runs.

    Parameters
    ----------
    yes
        Do it without asking.
    """
    run, settings = current.get(), options.settings()
    run.refuse_flags()
    from inferenceos.workflows.rollback import rollback

    run.finish(rollback(settings, run.terminal, yes))


@app.command(group=STEPS)
def knowledge(
    options: Output = Output(), *, model: str | None = None, health: bool = False
) -> None:
    """List what was tried, saved and learned.

    Parameters
    ----------
    model
        Only for this model.
    health
        Check the store instead, without changing it.
    """
    run, settings = current.get(), options.settings(model=model)
    run.refuse_flags()
    if health:
        from inferenceos.workflows.health import health as check_health

        run.finish(result := check_health(settings.data_dir))
        run.exit_status = int(not result.healthy)
    else:
        from inferenceos.workflows.knowledge import knowledge

        run.finish(knowledge(settings, run.terminal))
