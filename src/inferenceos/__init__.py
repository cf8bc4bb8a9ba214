"""InferenceOS makes a local LLM faster on its owner's machine, and proves the gain."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inferenceos.api import diagnose, serve, tune
    from inferenceos.errors import BadInput, InferenceOSError
    from inferenceos.serving.service import Service
    from inferenceos.store.tune_result import TuneResult
    from inferenceos.workflows.diagnose.diagnose import Diagnosis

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


def __getattr__(name: str) -> Any:
    """Import the library on first use, so that `--help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from inferenceos import api, errors

    return getattr(errors if hasattr(errors, name) else api, name)
