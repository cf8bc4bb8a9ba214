"""Each measuring command's result, as a file of its own."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from inferenceos.atomic import write_text
from inferenceos.dialogue import Dialogue
from inferenceos.record import Report

R = TypeVar("R", bound=Report)


def write_report(kind: str, result: R, folder: Path, dialogue: Dialogue) -> R:
    """Returns the result with the report's path filled in."""
    path = folder / "reports" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{kind}.json"
    placed = result.model_copy(update={"report": str(path)})
    try:
        write_text(path, placed.model_dump_json(indent=2) + "\n")
    except OSError as error:
        dialogue.say(f"No report was written: {error}.")
        return result
    return placed
