from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable data that is stored or reported as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Report(Record):
    """The result of a command that measures."""

    report: str | None = None
    """The path of the report file, if one was written."""
