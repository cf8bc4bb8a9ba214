"""Commands that manage the prompt cache."""

from cyclopts import App

from inferenceos.cli.app import EVERYDAY, app
from inferenceos.cli.invocation import current
from inferenceos.cli.options import Output

cache = App(
    name="cache", help="List or remove the conversations kept on disk.", group=EVERYDAY, sort_key=8
)
app.command(cache)


@cache.command(name="list")
def list_cache(options: Output = Output(), *, model: str | None = None) -> None:
    """Show what the prompt cache holds, without any of its text.

    Parameters
    ----------
    model
        Only for this model.
    """
    invocation, settings = current.get(), options.settings()
    invocation.refuse_flags()
    from inferenceos.workflows.cache import list_cache

    invocation.finish(list_cache(settings, model, invocation.terminal))


@cache.command(name="clear")
def clear_cache(options: Output = Output(), *, model: str | None = None) -> None:
    """Remove the saved conversations. The cache stays on for the models that have it.

    Parameters
    ----------
    model
        Only for this model.
    """
    invocation, settings = current.get(), options.settings()
    invocation.refuse_flags()
    from inferenceos.workflows.cache import clear_cache

    invocation.finish(clear_cache(settings, model, invocation.terminal))
