"""Options that commands share. None means not given, so a variable or settings file applies."""

from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from inferenceos.cli.invocation import current

if TYPE_CHECKING:
    from inferenceos.settings import Settings

# These options have no field in `Settings`, so a variable or a settings file cannot set them.
_NOT_IN_SETTINGS = ("json", "overrides", "evidence")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Output:
    json: bool = False
    """Print one JSON document, and everything else on standard error."""

    def settings(self, **more: object) -> "Settings":
        from inferenceos.log import start_log
        from inferenceos.settings import load_settings
        from inferenceos.store.home import prepare_home

        given = {
            name: value for name, value in asdict(self).items() if name not in _NOT_IN_SETTINGS
        }
        settings = load_settings(**given, **more)
        prepare_home(settings.data_dir)
        start_log(settings.data_dir, settings.log_mib, settings.log_backups)
        _report_ignored_dot_env_lines()
        return settings


@cache  # A command says this once, however often it asks for its settings.
def _report_ignored_dot_env_lines() -> None:
    from inferenceos.settings.files import HARMLESS, read_dot_env, settings_file

    if ignored := read_dot_env().ignored:
        current.get().terminal.say(
            f"Ignored in this folder's .env: {', '.join(ignored)}. That file may be another "
            f"project's, so it can set only {', '.join(sorted(HARMLESS))} and a built-in workload, "
            f"with no ${{...}}. If the lines are yours, move them to {settings_file()}."
        )


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ModelOptions(Output):
    model: str | None = None
    """A GGUF file, a Hugging Face owner/repo:quant, or an installed Ollama model."""
    context: int | None = None
    """Tokens of context, which a tune never changes. Default: what your engine flags or Ollama
    model give, or else 4096 (less if the model's limit is lower)."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SetupOptions(ModelOptions):
    engine: list[str] | None = None
    """A llama-server, ollama, or an installed engine's name. Repeat it to compare several."""
    workload: str | None = None
    """mixed (the default), chat, edit, long, agent, or a file of your own requests."""
    gpu: int | None = None
    """Use only this NVIDIA GPU, by its number in nvidia-smi."""
    rpc: Annotated[str | None, Parameter(metavar="HOST:PORT,...")] = None
    """llama.cpp RPC workers that you run, to use as devices. RPC has no authentication."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class MeasureOptions(SetupOptions):
    effort: str | None = None
    """quick, balanced (the default) or thorough."""
    goal: str | None = None
    """speed (the default), latency, memory or energy."""
    concurrency: int | None = None
    """Requests in flight at once. Default: 1."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SearchOptions(MeasureOptions):
    draft: str | None = None
    """A small model with the same tokenizer, to draft tokens. Default: one found here."""
    skip: Annotated[list[str] | None, Parameter(metavar="CARD")] = None
    """A card (a kind of setting) that the search should not try. May be repeated."""
    reserve_vram: Annotated[int | None, Parameter(metavar="MIB")] = None
    """GPU memory to leave free, with the context full. Default: 512."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PortOptions(Output):
    port: int | None = None
    """The port on 127.0.0.1. Default: 8080."""
    api_key_file: Path | None = None
    """A file with your own key. Default: a new key for each start."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ServeOptions(PortOptions, SetupOptions):
    pass


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TunedOptions(Output):
    model: str | None = None
    """The model of the tune to use. Omitted options come from the latest matching tune."""
    context: int | None = None
    """The context size of the tune to use."""
    workload: str | None = None
    """The workload of the tune to use."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class WatchOptions(SetupOptions):
    url: str | None = None
    """Watch a llama-server or Ollama that is already running."""
    api_key_file: Path | None = None
    """A file with that server's key."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DiagnoseOptions(WatchOptions):
    reasoning_model: str | None = None
    """The local model to ask for a second opinion. Default: the model under test."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CatalogOptions(Output):
    model: str | None = None
    """The model. Default: one of the catalog's that is on this machine."""
    draft: str | None = None
    """The profile's draft model, if it is not beside the model."""
    engine: list[str] | None = None
    """Consider only this engine. May be repeated."""
    gpu: int | None = None
    """The NVIDIA GPU, by its number in nvidia-smi. Default: 0."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SelectOptions(CatalogOptions):
    context: int | None = None
    """The smallest context that a profile must offer."""
    memory_percent: int | None = None
    """The share of the accelerator's memory that a profile may need. Default: 80."""
    overrides: Path | None = None
    """A file that requires a profile or backend, or lowers limits."""
    evidence: list[Path] | None = None
    """A file from `catalog benchmark`. May be repeated."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ActivateOptions(PortOptions, SelectOptions):
    pass
