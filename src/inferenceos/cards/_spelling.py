"""How a card's value is written for an engine, and read back from the user's flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from inferenceos.engines import Build
from inferenceos.errors import Unsupported
from inferenceos.setup import Value

FlagValues = dict[str, str | None]
"""Flags with their values. A spelling removes those that it understands."""


@dataclass(frozen=True)
class Arguments:
    options: Mapping[str, str | None] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


class Spelling:
    flags: tuple[str, ...] = ()
    """Every flag that it may write or read, in all builds."""
    variables: tuple[str, ...] = ()
    inherits = False
    """Whether the user's own values of those variables stand while the card has none."""

    def write(self, value: Value, build: Build) -> Arguments:
        """Raises Unsupported if the build cannot say it."""
        return Arguments()

    def read(self, given: FlagValues) -> str | None:
        """The value that the flags stand for, as the card would parse it."""
        return None


def take(given: FlagValues, *flags: str) -> str | None:
    """Removes the flags. Returns the last one's value, or "" if it has none."""
    values = [given.pop(flag) or "" for flag in list(given) if flag in flags]
    return values[-1] if values else None


def take_item(given: FlagValues, flag: str, item: str) -> bool:
    """Removes one item from a flag's comma-separated list."""
    items = (given.get(flag) or "").split(",")
    if item not in items:
        return False
    given[flag] = ",".join(each for each in items if each != item)
    if not given[flag]:
        del given[flag]
    return True


class Option(Spelling):
    """A flag followed by the value."""

    def __init__(self, *flags: str) -> None:
        self.flags = flags

    def write(self, value: Value, build: Build) -> Arguments:
        text = ("on" if value else "off") if isinstance(value, bool) else str(value)
        return Arguments({build.flag(*self.flags): text})

    def read(self, given: FlagValues) -> str | None:
        return take(given, *self.flags)


class Toggle(Spelling):
    """A bare flag that turns the setting away from its default."""

    def __init__(self, *flags: str, means: bool = True) -> None:
        self.flags = flags
        self._means = means

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments({build.flag(*self.flags): None} if value == self._means else {})

    def read(self, given: FlagValues) -> str | None:
        return None if take(given, *self.flags) is None else str(self._means)


class Variable(Spelling):
    """A switch in the environment, which only some builds read."""

    def __init__(self, name: str, means: bool = True) -> None:
        self.variables = (name,)
        self._means = means

    def write(self, value: Value, build: Build) -> Arguments:
        (name,) = self.variables
        if not build.reads_variable(name):
            raise Unsupported(f"this build does not read {name}")
        return Arguments(environment={name: str(int(value))} if value == self._means else {})
