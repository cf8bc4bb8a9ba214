"""The results of the quality gate."""

from typing import Literal

from pydantic import computed_field

from inferenceos.record import Record

NEAR_TIE_REASON = "the answers first differ where two tokens were almost equally likely"


class Check(Record):
    name: str
    result: Literal["passed", "failed", "not judged"]
    detail: str = ""


class Quality(Record):
    checks: tuple[Check, ...]
    divergence: float | None = None
    """The worst mean KL divergence of three groups: passages, known answers and recall.

    A group with few positions has three times the limit, so its value is divided by three.
    """
    positions: int = 0
    recall_depth: int = 0
    baseline_broken: bool = False
    stand_in: str = ""
    """The changes that turn a slow baseline into its stand-in, or empty if none was used."""
    against_defaults: bool = False
    """Whether the engine's defaults gave the reference answers, as the baseline is lossy."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not self.summary

    @property
    def stand_in_note(self) -> str:
        note = f" Your setup is slow, so all but one check used a copy of it with {self.stand_in}."
        return note if self.stand_in else ""

    @property
    def summary(self) -> str:
        """The failed checks with their details, or an empty string if all passed."""
        return "; ".join(f"{c.name}: {c.detail}" for c in self.checks if c.result == "failed")


def checked(name: str, problem: str | None) -> Check:
    return Check(name=name, result="failed" if problem else "passed", detail=problem or "")


def not_judged(name: str, why: str = "the baseline fails it") -> Check:
    return Check(name=name, result="not judged", detail=why)


def crashed(error: Exception) -> Quality:
    return Quality(checks=(checked("engine failure", str(error)),))
