"""The spelling of keeping some tensors of the first layers on the CPU."""

from inferenceos.cards._spelling import Given, Spelling, Words, take
from inferenceos.engines import Build
from inferenceos.setup import Value

OVERRIDE = "--override-tensor"


class FirstLayers(Spelling):
    """By the build's own short flag, or else by a pattern."""

    def __init__(self, pattern: str, *flags: str) -> None:
        self.flags = (*flags, OVERRIDE)
        self._pattern = pattern

    def write(self, value: Value, build: Build) -> Words:
        if build.help_for(self.flags[0]):
            return Words({self.flags[0]: str(value)})
        layers = "|".join(map(str, range(int(value))))
        return Words(
            {build.flag(OVERRIDE): rf"blk\.({layers})\.{self._pattern}=CPU"} if value else {}
        )

    def read(self, given: Given) -> str | None:
        return take(given, *self.flags[:-1])
