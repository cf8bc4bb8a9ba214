"""The Python interface. Options have the names of the settings; nothing is printed or asked."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from inferenceos.dialogue import Dialogue
from inferenceos.errors import BadInput, InferenceOSError
from inferenceos.serving import serve as serving
from inferenceos.serving.serve import Service
from inferenceos.settings import load_settings
from inferenceos.tuning import tune as tuning
from inferenceos.tuning.tune import TuneResult

__all__ = ["BadInput", "InferenceOSError", "Service", "TuneResult", "serve", "tune"]


def tune(
    *,
    flags: Sequence[str] = (),
    yes: bool = False,
    build_engine: bool = False,
    fresh: bool = False,
    **options: Any,
) -> TuneResult:
    """Finds and confirms a faster setup, and saves it if `yes`."""
    return tuning.tune(load_settings(**options), flags, Dialogue(), yes, build_engine, fresh)


def serve(*, flags: Sequence[str] = (), **options: Any) -> AbstractContextManager[Service]:
    """Serves the saved setup for as long as the `with` block runs."""
    return serving.serve(load_settings(**options), flags, Dialogue())
