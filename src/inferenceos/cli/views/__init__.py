"""Finds the view of a result. Views are named after the types that they show."""

from collections.abc import Iterable
from typing import Any

from rich.console import RenderableType

from inferenceos.cli.views import catalogs, diagnoses, facts, runs, service

_VIEWS: dict[str, Any] = {
    **catalogs.VIEWS,
    **diagnoses.VIEWS,
    **facts.VIEWS,
    **runs.VIEWS,
    **service.VIEWS,
}


def render(record: object) -> Iterable[RenderableType]:
    """By name, so that showing one result does not import the code of all the others."""
    parts: Iterable[RenderableType] = _VIEWS[type(record).__name__](record)
    return parts
