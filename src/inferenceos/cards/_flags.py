"""Turns the user's llama-server flags into a starting setup."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from inferenceos.cards._apply import LIST_FLAGS
from inferenceos.cards._registry import all_cards
from inferenceos.cards._spelling import Given, take
from inferenceos.engines import Build
from inferenceos.errors import BadInput
from inferenceos.setup import Value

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
        "InferenceOS reads the engine's log, and sets its form.",
    ),
    **dict.fromkeys(("-mu", "--model-url", "-hff", "--hf-file"), "Name the model with --model."),
}


@dataclass(frozen=True)
class UserFlags:
    values: dict[str, Value]
    others: tuple[str, ...]
    context: int | None
    """The value of -c, where 0 stands for the model's limit."""
    context_shares: int
    """How many slots the engine divides that among."""
    model: str | None

    @property
    def caps_slots(self) -> bool:
        return "--kv-unified-per-slot" in self.others


def read_flags(arguments: Sequence[str], build: Build) -> UserFlags:
    flags = list(split_flags(arguments, build))
    given: Given = {}
    for flag, *words in flags:
        earlier = given.pop(flag, None) if flag in LIST_FLAGS else None
        given.pop(flag, None)  # The last mention wins, so it must come last.
        given[flag] = ",".join(filter(None, [earlier, *words])) or None
    model = take(given, "-m", "--model", "-hf", "-hfr", "--hf-repo")
    context = take(given, "-c", "--ctx-size")
    if context is not None and not context.isdecimal():
        raise BadInput(f"-c is {context!r}, which is not a number of tokens.")
    values = _card_values(given, build)
    others = [word for flag in flags if flag[0] in given.keys() - LIST_FLAGS for word in flag]
    others += [word for flag in LIST_FLAGS if flag in given for word in (flag, str(given[flag]))]
    # The engine divides -c among a given number of slots, unless they share the cache.
    slots = 1 if {"-kvu", "--kv-unified"} & given.keys() else int(values.get("slots", 1))
    return UserFlags(values, tuple(others), None if context is None else int(context), slots, model)


def read_variables(variables: Mapping[str, str], build: Build) -> dict[str, Value]:
    """An engine ignores a variable whose value it cannot use, and so do we."""
    values: dict[str, Value] = {}
    for name, text in variables.items():
        with contextlib.suppress(BadInput):
            values |= _card_values({name: text}, build)
    return values


def _card_values(given: Given, build: Build) -> dict[str, Value]:
    """Removes from `given` whatever a card owns."""
    values = {}
    for card in all_cards().values():
        text = card.spelling_for(build).read(given) if build.kind in card.spellings else None
        if text is not None and (value := card.parse(text)) is not None:
            values[card.id] = value
    return values


def override_flags(saved: Sequence[str], given: Sequence[str], build: Build) -> tuple[str, ...]:
    """Each given flag replaces the saved ones of the same meaning, however they are spelled."""

    def meaning(flag: str) -> str:
        return build.help_for(flag.removesuffix("-scaled")) or flag

    replaced = {meaning(flag) for flag, *_ in split_flags(given, build)}
    kept = (each for each in split_flags(saved, build) if meaning(each[0]) not in replaced)
    return (*(word for each in kept for word in each), *given)


def without_refused(arguments: Sequence[str], build: Build) -> list[str]:
    """A running server's own flags, less its address, its keys and the form of its log."""
    kept, skipping = [], 0
    for word in arguments:
        if skipping:
            skipping -= 1
        elif (flag := word.partition("=")[0].replace("_", "-")) in _REFUSED:
            skipping = 0 if "=" in word else build.values_of(flag) or 0
        else:
            kept.append(word)
    return kept


def split_flags(arguments: Sequence[str], build: Build) -> Iterator[list[str]]:
    words = list(reversed(arguments))
    while words:
        flag, joined, value = words.pop().partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        if joined:
            words.append(value)
        if flag in _REFUSED:
            raise BadInput(f"{flag} cannot follow `--`. {_REFUSED[flag]}")
        count = build.values_of(flag)
        if count is None:
            raise BadInput(f"The engine {build.name} has no flag {flag}. See its --help.")
        if len(words) < count or any(build.help_for(word) for word in words[len(words) - count :]):
            raise BadInput(f"{flag} needs a value. The engine says: {build.help_for(flag)}")
        yield [flag, *(_anchored(words.pop(), build.help_for(flag)) for _ in range(count))]


def _anchored(value: str, help_text: str) -> str:
    """A file keeps its meaning when the setup is started from another folder."""
    hint = help_text.split()[0]
    names_file = any(word in hint for word in ("FNAME", "FILE", "PATH"))
    return str(Path(value).absolute()) if names_file and Path(value).exists() else value
