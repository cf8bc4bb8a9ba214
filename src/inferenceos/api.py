"""The Python interface. Options have the names of the settings; nothing is printed or asked."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from inferenceos.dialogue import Dialogue
from inferenceos.serving.service import Service
from inferenceos.settings import Settings, load_settings
from inferenceos.store.home import prepare_home
from inferenceos.store.tune_result import TuneResult
from inferenceos.workflows import serve as serving
from inferenceos.workflows import tune as tuning
from inferenceos.workflows.diagnose import diagnose as diagnosing
from inferenceos.workflows.diagnose.diagnose import Diagnosis


def tune(
    *,
    flags: Sequence[str] = (),
    yes: bool = False,
    build_engine: bool = False,
    fresh: bool = False,
    fetch_draft: bool = False,
    **options: Any,
) -> TuneResult:
    """Find and confirm a faster setup. It is saved only if `yes` is true."""
    return tuning.tune(_settings(options), flags, Dialogue(), yes, build_engine, fresh, fetch_draft)


def diagnose(
    *, flags: Sequence[str] = (), deep: bool = False, ops: bool = False, **options: Any
) -> Diagnosis:
    """Find out why a model, or the server at `url`, is slow."""
    return diagnosing.diagnose(_settings(options), flags, Dialogue(), deep, ops)


def serve(
    *, flags: Sequence[str] = (), record: Path | str | None = None, **options: Any
) -> AbstractContextManager[Service]:
    """Serve the saved setup for as long as the `with` block runs."""
    return serving.serve(_settings(options), flags, Dialogue(), Path(record) if record else None)


def _settings(options: dict[str, Any]) -> Settings:
    settings = load_settings(**options)
    prepare_home(settings.data_dir)
    return settings
