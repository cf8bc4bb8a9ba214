"""Learns a build's flags from its `--help`, and uses them to parse the user's flags."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from inferenceos.engines.protocol import ParsedFlags
from inferenceos.errors import BadInput

_ENTRY = re.compile(r"((?:--?[\w.-]+, +)*--?\w[\w.-]*)(?: (\S.*?))?(?:  +(.*))?")


LIST_FLAGS = ("--spec-type", "--override-tensor", "-ot")
SHARED_CONTEXT_FLAGS = frozenset({"-kvu", "--kv-unified"})
_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo")
_CONTEXT_FLAGS = ("-c", "--ctx-size")
_REFUSED = {
    "--host": "Servers listen on loopback only.",
    "--port": "Give --port to `start`, before the `--`.",
    "--api-key": "Each start makes its own key; `start --api-key-file FILE` takes yours.",
    **dict.fromkeys(("-hft", "--hf-token"), "It would be stored. Set HF_TOKEN instead."),
    "--api-key-file": "Give --api-key-file to `start`, before the `--`.",
    **dict.fromkeys(
        ("--api-prefix", "--ssl-key-file", "--ssl-cert-file", "--reuse-port"),
        "InferenceOS sets the server's address.",
    ),
    **dict.fromkeys(
        (
            "--log-disable",
            "--log-jsonl",
            "-v",
            "--verbose",
            "-lv",
            "--verbosity",
            "--log-verbosity",
        ),
        "InferenceOS reads the engine's log, so it sets the log's format itself.",
    ),
    **dict.fromkeys(("-mu", "--model-url", "-hff", "--hf-file"), "Name the model with --model."),
}


class Flag(NamedTuple):
    values: int
    """How many values follow the flag."""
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


def parse_flags(arguments: Sequence[str], known: Mapping[str, Flag], engine: str) -> ParsedFlags:
    options = list(split_flags(arguments, known, engine))

    def last_value(flags: Sequence[str]) -> str | None:
        return next((each[1] for each in reversed(options) if each[0] in flags), None)

    context, names = last_value(_CONTEXT_FLAGS), {each[0] for each in options}
    if context is not None and not context.isdecimal():
        raise BadInput(f"-c is {context!r}, which is not a number of tokens.")
    return ParsedFlags(
        options=tuple(each for each in options if each[0] not in (*_MODEL_FLAGS, *_CONTEXT_FLAGS)),
        model=last_value(_MODEL_FLAGS),
        context=None if context is None else int(context),
        shares_context=bool(names & SHARED_CONTEXT_FLAGS),
        caps_slot_context="--kv-unified-per-slot" in names,
    )


def split_flags(
    arguments: Sequence[str], known: Mapping[str, Flag], engine: str
) -> Iterator[tuple[str, ...]]:
    """Yield each flag together with its values."""
    words = list(reversed(arguments))
    while words:
        flag, joined, value = words.pop().partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        if joined:
            words.append(value)
        if flag in _REFUSED:
            raise BadInput(f"{flag} cannot follow `--`. {_REFUSED[flag]}")
        if flag not in known:
            raise BadInput(f"The engine {engine} has no flag {flag}. See its --help.")
        count, help_text = known[flag]
        if len(words) < count or any(word in known for word in words[len(words) - count :]):
            raise BadInput(f"{flag} needs a value. The engine says: {help_text}")
        yield (flag, *(_absolute_if_file(words.pop(), help_text) for _ in range(count)))


def unknown_flag(arguments: Sequence[str], known: Mapping[str, Flag]) -> str | None:
    place = 0
    while place < len(arguments):
        if arguments[place] not in known:
            return arguments[place]
        place += 1 + known[arguments[place]].values
    return None


def override_flags(
    saved: Sequence[str], given: Sequence[str], known: Mapping[str, Flag], engine: str
) -> tuple[str, ...]:
    def meaning(flag: str) -> Flag:
        """All spellings of a flag share one entry in the help. --lora-scaled counts as --lora."""
        return known.get(flag.removesuffix("-scaled"), known[flag])

    replaced = {meaning(flag) for flag, *_ in split_flags(given, known, engine)}
    kept = (each for each in split_flags(saved, known, engine) if meaning(each[0]) not in replaced)
    return (*(word for each in kept for word in each), *given)


def without_server_flags(arguments: Sequence[str], known: Mapping[str, Flag]) -> list[str]:
    kept, values_to_skip = [], 0
    for word in arguments:
        if values_to_skip:
            values_to_skip -= 1
        elif (flag := word.partition("=")[0].replace("_", "-")) in _REFUSED:
            values_to_skip = known[flag].values if flag in known and "=" not in word else 0
        else:
            kept.append(word)
    return kept


def _absolute_if_file(value: str, help_text: str) -> str:
    """Make a file's path absolute, because the setup may later be started from another folder."""
    hint = help_text.split()[0]
    names_file = any(word in hint for word in ("FNAME", "FILE", "PATH"))
    return str(Path(value).absolute()) if names_file and Path(value).exists() else value
