"""Commands that serve, monitor and roll back."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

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
def start(
    options: ServeOptions = ServeOptions(),
    *,
    record: Path | None = None,
    prompt_cache: Annotated[bool | None, Parameter(negative="--no-prompt-cache")] = None,
    repair: Annotated[list[str] | None, Parameter(metavar="NAME")] = None,
) -> None:
    """Serve the saved setup to OpenAI clients, until Ctrl+C.

    Parameters
    ----------
    record
        Add the text of each chat request to this file, as a workload for `tune`.
    prompt_cache
        Keep conversations on disk, so that none is prefilled twice. Remembered for this model.
    repair
        Change prompts so that more of them can be reused: tool-order or late-system.
    """
    invocation = current.get()
    settings = options.settings(prompt_cache=prompt_cache, repair=repair)
    from inferenceos.workflows.serve import serve

    until_stopped(serve(settings, invocation.flags, invocation.terminal, record))


@app.command(group=UNATTENDED, sort_key=1)
def serve(options: PortOptions = PortOptions(), *, deployment: Path) -> None:
    """Serve exactly the setup in a deployment. Fail if it no longer matches.

    Parameters
    ----------
    deployment
        A file that `optimize` wrote.
    """
    invocation, settings = current.get(), options.settings()
    invocation.refuse_flags()
    from inferenceos.workflows.serve import serve_deployment

    until_stopped(serve_deployment(deployment, settings, invocation.terminal))


def until_stopped(serving: "contextlib.AbstractContextManager[Service]") -> None:
    invocation = current.get()
    with serving as service, contextlib.suppress(KeyboardInterrupt):
        invocation.finish(service.ready, one_line=True)
        service.wait()
    if service.clean_shutdown:
        invocation.terminal.say("Stopped. The shutdown was clean.")
    else:
        cause = "a private file remains" if service.leftovers else "the engine had to be killed"
        invocation.terminal.say(f"Stopped. The shutdown was not clean: {cause}.")
        invocation.exit_status = 1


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
    invocation, settings = current.get(), options.settings(duration=duration, approval=approval)
    from inferenceos.workflows.monitor import monitor

    invocation.finish(monitor(settings, invocation.flags, invocation.terminal))


@app.command(group=EVERYDAY, sort_key=4)
def rollback(options: TunedOptions = TunedOptions(), *, yes: bool = False) -> None:
    """Undo the last applied change, and check that the earlier setup runs.

    Parameters
    ----------
    yes
        Do it without asking.
    """
    invocation, settings = current.get(), options.settings()
    invocation.refuse_flags()
    from inferenceos.workflows.rollback import rollback

    invocation.finish(rollback(settings, invocation.terminal, yes))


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
    invocation, settings = current.get(), options.settings(model=model)
    invocation.refuse_flags()
    if health:
        from inferenceos.workflows.health import health as check_health

        invocation.finish(result := check_health(settings.data_dir))
        invocation.exit_status = int(not result.healthy)
    else:
        from inferenceos.workflows.knowledge import knowledge

        invocation.finish(knowledge(settings, invocation.terminal))
