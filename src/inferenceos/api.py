"""The Python interface. Options have the names of the settings; nothing is printed or asked."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.serving import serve as serving
from inferenceos.serving.serve import Service
from inferenceos.settings import Settings, load_settings
from inferenceos.store.home import prepare_home
from inferenceos.tuning import diagnose as diagnosing
from inferenceos.tuning import tune as tuning
from inferenceos.tuning.diagnose import Diagnosis
from inferenceos.tuning.result import TuneResult

__all__ = [
    "BadInput",
    "Diagnosis",
    "InferenceOSError",
    "Service",
    "TuneResult",
    "diagnose",
    "serve",
    "tune",
]


def tune(
    *,
    flags: Sequence[str] = (),
    yes: bool = False,
    build_engine: bool = False,
    fresh: bool = False,
    **options: Any,
) -> TuneResult:
    """Finds and confirms a faster setup, and saves it if `yes`."""
    return tuning.tune(_settings(options), flags, Dialogue(), yes, build_engine, fresh)


def diagnose(
    *, flags: Sequence[str] = (), deep: bool = False, ops: bool = False, **options: Any
) -> Diagnosis:
    """Says why a model, or the server at `url`, is slow."""
    return diagnosing.diagnose(_settings(options), flags, Dialogue(), deep, ops)


def serve(
    *, flags: Sequence[str] = (), record: Path | str | None = None, **options: Any
) -> AbstractContextManager[Service]:
    """Serves the saved setup for as long as the `with` block runs."""
    return serving.serve(_settings(options), flags, Dialogue(), Path(record) if record else None)


def _settings(options: dict[str, Any]) -> Settings:
    prepare_home(settings := load_settings(**options))
    return settings
