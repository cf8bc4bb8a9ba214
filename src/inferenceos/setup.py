"""`Setup` describes how a model is run: the engine build, the context and the settings."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import field_serializer, field_validator

from inferenceos.record import Record

Value = bool | int | str
Changes = Mapping[str, Value | None]
"""New values by card id. None resets a setting to the engine's default."""

ENGINE = "engine"


class Setup(Record):
    engine: str
    """The path of the engine's program."""
    context: int
    """Tokens of context for each request."""
    settings: tuple[tuple[str, Value], ...] = ()
    flags: tuple[str, ...] = ()
    """The user's own flags that belong to no card. They are passed to the engine unchanged."""

    @field_validator("settings", mode="before")
    @classmethod
    def _sorted_by_card(cls, settings: Mapping[str, Value]) -> list[tuple[str, Value]]:
        return sorted(dict(settings).items())

    @field_serializer("settings")
    def _as_map(self, settings: tuple[tuple[str, Value], ...]) -> dict[str, Value]:
        return dict(settings)

    @property
    def values(self) -> dict[str, Value]:
        """Every card's value, the engine build included."""
        return {ENGINE: self.engine, **dict(self.settings)}

    def get(self, card_id: str) -> Value | None:
        return self.values.get(card_id)

    def changed(self, changes: Changes) -> Self:
        values = {key: v for key, v in {**self.values, **changes}.items() if v is not None}
        engine = str(values.pop(ENGINE))
        return self.model_copy(update={"engine": engine, "settings": tuple(sorted(values.items()))})

    def with_flags(self, flags: Sequence[str]) -> Self:
        return self.model_copy(update={"flags": tuple(flags)})

    def defaults(self) -> Self:
        """Reset every setting to the engine's default, except the user's choice of GPU."""
        return self.model_copy(
            update={"settings": tuple(s for s in self.settings if s[0] == "gpu")}
        )

    def changes_from(self, other: "Setup") -> dict[str, Value | None]:
        """Return the changes that turn `other` into this setup."""
        ids = {**self.values, **other.values}
        return {key: self.get(key) for key in ids if self.get(key) != other.get(key)}


def changes_text(changes: Changes) -> str:
    """Format the changes in the syntax that `experiment --set` takes."""

    def value_text(value: Value | None) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        return "default" if value is None else str(value)

    return ", ".join(f"{key}={value_text(value)}" for key, value in changes.items())
