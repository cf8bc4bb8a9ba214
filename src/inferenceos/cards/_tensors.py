"""The spelling for cards that keep some tensors of the first N layers on the CPU."""

from inferenceos.cards._spelling import Arguments, FlagValues, Spelling, take
from inferenceos.engines import Build
from inferenceos.setup import Value

OVERRIDE = "--override-tensor"


class FirstLayers(Spelling):
    """Writes the dedicated flag if the build has it, and otherwise an --override-tensor pattern."""

    def __init__(self, pattern: str, *flags: str) -> None:
        self.flags = (*flags, OVERRIDE)
        self._pattern = pattern

    def write(self, value: Value, build: Build) -> Arguments:
        if build.has_flag(self.flags[0]):
            return Arguments({self.flags[0]: str(value)})
        layers = "|".join(map(str, range(int(value))))
        return Arguments(
            {build.flag(OVERRIDE): rf"blk\.({layers})\.{self._pattern}=CPU"} if value else {}
        )

    def read(self, given: FlagValues) -> str | None:
        return take(given, *self.flags[:-1])
