"""Commands that manage engines."""

from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App

from inferenceos.cli.app import EVERYDAY, app
from inferenceos.cli.invocation import current
from inferenceos.cli.options import Output

if TYPE_CHECKING:
    from inferenceos.engines import Build

engine = App(
    name="engine", help="List, install, compile or remove engines.", group=EVERYDAY, sort_key=9
)
app.command(engine)


@engine.command(name="list")
def list_engines(options: Output = Output()) -> None:
    """Show the engines on this machine."""
    invocation = current.get()
    from inferenceos.engines.installed import known_builds

    _show_engines(known_builds(options.settings().cache_dir, invocation.terminal))


@engine.command(name="install")
def install_engine(
    options: Output = Output(), *, conda: str | None = None, ollama: bool = False
) -> None:
    """Install the official release for this machine, or else conda-forge's build.

    Parameters
    ----------
    conda
        Install this version from conda-forge instead, such as 9222.
    ollama
        Install Ollama from conda-forge instead.
    """
    from inferenceos.engines.installed import install_engine, install_ollama
    from inferenceos.machine import describe_machine

    settings, terminal = options.settings(), current.get().terminal
    if ollama:
        _show_engines([install_ollama(settings.cache_dir, terminal, conda)])
    else:
        _show_engines([install_engine(settings.sources, describe_machine(), terminal, conda)])


@engine.command(name="build")
def build_engine(
    options: Output = Output(), *, source: Path | None = None, ik: bool = False
) -> None:
    """Compile an engine for this machine's CPU, and for CUDA if the toolkit is here.

    Parameters
    ----------
    source
        A source tree to use in place of the pinned one.
    ik
        Compile ik_llama.cpp, a fork with other CPU kernels, for the CPU only.
    """
    from inferenceos.engines.installed import build_engine

    cache, terminal = options.settings().cache_dir, current.get().terminal
    _show_engines([build_engine(cache, terminal, source, ik)])


@engine.command(name="remove")
def remove_engine(name: str, /, options: Output = Output()) -> None:
    """Remove an engine that InferenceOS installed, and list the rest.

    Parameters
    ----------
    name
        As `engine list` shows it.
    """
    from inferenceos.engines.installed import known_builds, remove_engine

    settings, terminal = options.settings(), current.get().terminal
    remove_engine(name, settings.cache_dir)
    terminal.say(f"Removed {name}.")
    _show_engines(known_builds(settings.cache_dir, terminal))


def _show_engines(builds: "list[Build]") -> None:
    from inferenceos.machine import describe_machine
    from inferenceos.workflows.profile import describe_engines

    current.get().finish(describe_engines(builds, describe_machine()))
