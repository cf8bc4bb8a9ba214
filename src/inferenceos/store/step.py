"""The record of one change that a search tried."""

from enum import StrEnum
from typing import Any

from pydantic import ConfigDict, Field, model_validator

from inferenceos.record import Record
from inferenceos.setup import Value


class StepOutcome(StrEnum):
    KEPT = "kept"
    """The change became part of the fastest setup so far."""
    FASTER = "faster"
    """A speculation setting was faster, and competes with the others that were."""
    NO_GAIN = "no gain"
    SLOWER = "slower"
    SLOWS_A_CLASS = "slows a class"
    """It slows a class of requests or generation, even if it is faster overall."""
    NO_EFFECT = "it had no effect"
    TOO_CLOSE = "too close to call"
    FAILED = "failed"


class Step(Record):
    """A change that was tried, with its predicted gain beside the measured one."""

    model_config = ConfigDict(serialize_by_alias=True)

    changes: dict[str, Value | None]
    why: str
    outcome: StepOutcome
    detail: str = Field(default="", serialization_alias="verdict")
    """The outcome as text for the user, such as "slows chat" or an error message."""
    predicted: float | None = None
    measured: float | None = None
    predicted_acceptance: float | None = None
    measured_acceptance: float | None = None

    @property
    def has_gained(self) -> bool:
        return self.outcome in (StepOutcome.KEPT, StepOutcome.FASTER)

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, fields: Any) -> Any:
        """Derive `detail` or `outcome` from the other. Up to 0.2.0, only the text was stored."""
        if not isinstance(fields, dict) or not (
            text := fields.get("detail") or fields.get("verdict") or fields.get("outcome")
        ):
            return fields
        other = StepOutcome.SLOWS_A_CLASS if str(text).startswith("slows ") else StepOutcome.FAILED
        outcome = text if text in list(StepOutcome) else other
        return {"outcome": outcome, **fields, "detail": str(text)}
