"""Finds the view of a result. Views are named after the types that they show."""

from collections.abc import Iterable
from typing import Any

from rich.console import RenderableType

from inferenceos.cli import (
    views_of_catalogs,
    views_of_diagnoses,
    views_of_facts,
    views_of_runs,
    views_of_service,
)

_VIEWS: dict[str, Any] = {
    **views_of_catalogs.VIEWS,
    **views_of_diagnoses.VIEWS,
    **views_of_facts.VIEWS,
    **views_of_runs.VIEWS,
    **views_of_service.VIEWS,
}


def render(record: object) -> Iterable[RenderableType]:
    """By name, so that showing one result does not import the code of all the others."""
    parts: Iterable[RenderableType] = _VIEWS[type(record).__name__](record)
    return parts
