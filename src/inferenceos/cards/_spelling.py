"""Spellings, which convert between a card's value and one engine's flags or variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from inferenceos.engines import Build
from inferenceos.errors import Unsupported
from inferenceos.setup import Value

FlagValues = dict[str, str | None]
"""The user's flags or variables with their values. `Spelling.read` removes those that it uses."""


@dataclass(frozen=True)
class Arguments:
    """The flags and environment variables that express one card's value."""

    options: Mapping[str, str | None] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


class Spelling:
    """How one engine expresses a card's value. This base class writes and reads nothing."""

    flags: tuple[str, ...] = ()
    """Every flag that it may write or read, including other builds' names for the same flag."""
    variables: tuple[str, ...] = ()
    """Every environment variable that it may write or read."""
    inherits = False
    """Whether the engine inherits those variables from the user when the card is not set."""

    def write(self, value: Value, build: Build) -> Arguments:
        """Return the arguments for this value. Raise Unsupported if the build cannot express it."""
        return Arguments()

    def read(self, given: FlagValues) -> str | None:
        """Remove this setting's flags from `given`, and return their value as text, or None."""
        return None


def for_llama_servers(spelling: Spelling) -> dict[str, Spelling]:
    """Return the spellings of a setting that llama.cpp and ik_llama.cpp express alike."""
    return {"llamacpp": spelling, "ik": spelling}


def take(given: FlagValues, *flags: str) -> str | None:
    """Remove these flags from `given`, and return the value of the last one.

    Return "" if that flag has no value, and None if none of the flags is present.
    """
    values = [given.pop(flag) or "" for flag in list(given) if flag in flags]
    return values[-1] if values else None


def take_item(given: FlagValues, flag: str, item: str) -> bool:
    """Remove one item from a flag's comma-separated list, and return whether it was there."""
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
    """A flag without a value. `means` is the card's value when the flag is present."""

    def __init__(self, *flags: str, means: bool = True) -> None:
        self.flags = flags
        self._means = means

    def write(self, value: Value, build: Build) -> Arguments:
        return Arguments({build.flag(*self.flags): None} if value == self._means else {})

    def read(self, given: FlagValues) -> str | None:
        return None if take(given, *self.flags) is None else str(self._means)


class Variable(Spelling):
    """An environment variable that only some builds read. It is set if the value equals `means`."""

    def __init__(self, name: str, means: bool = True) -> None:
        self.variables = (name,)
        self._means = means

    def write(self, value: Value, build: Build) -> Arguments:
        (name,) = self.variables
        if not build.reads_variable(name):
            raise Unsupported(f"this build does not read {name}")
        return Arguments(environment={name: str(int(value))} if value == self._means else {})
