"""Finds the view that renders a result, by the name of the result's class."""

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
    """Look the view up by class name, so that no other command's code has to be imported."""
    parts: Iterable[RenderableType] = _VIEWS[type(record).__name__](record)
    return parts
