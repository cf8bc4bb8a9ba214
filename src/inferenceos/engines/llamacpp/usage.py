"""The flags that a build accepts, read from its own `--help`."""

import re
from typing import NamedTuple

_ENTRY = re.compile(r"((?:--?[\w.-]+, +)*--?\w[\w.-]*)(?: (\S.*?))?(?:  +(.*))?")


class Flag(NamedTuple):
    values: int
    help: str


def parse_usage(text: str) -> dict[str, Flag]:
    flags = {}
    for entry in re.split(r"\n(?=-)", text):
        first, _, rest = entry.partition("\n")
        match = _ENTRY.fullmatch(first.rstrip())
        # Removed flags stay in the help, with a notice.
        if not match or "has been removed" in entry:
            continue
        hint = match[2] or ""
        # "START END" is two values; "<tensor name pattern>=<buffer type>" is one.
        values = len(re.sub(r"<.*?>", "x", hint).split())
        flag = Flag(values, " ".join(f"{hint} {match[3] or ''} {rest}".split()))
        flags.update(dict.fromkeys(re.split(r", +", match[1]), flag))
    return flags
