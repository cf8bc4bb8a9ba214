"""Generates a coding agent's requests: tools, their results, an edit, a sub-agent and a title.

The tools and their calls are written as text, as several agents write them, because many chat
templates refuse the API's own tool messages. The history is fixed, so that every setup gets exactly
the same prompts.
"""

import json
import random
from typing import NamedTuple

from inferenceos.engines import Chat, Message
from inferenceos.measure.workloads.workload import Size, Task

_NOUNS = (
    "order", "invoice", "parcel", "ticket", "account", "report", "sensor", "route", "booking",
    "payment", "message", "schedule", "review", "coupon", "device", "address",
)  # fmt: skip
_VERBS = ("load", "check", "merge", "export", "archive", "price", "count", "update", "find", "sort")
_FIELDS = (
    "status",
    "total",
    "owner",
    "created",
    "weight",
    "region",
    "priority",
    "label",
    "retries",
)
_FUNCTIONS = (
    "def {verb}_{noun}s({noun}s, limit={number}):\n"
    "    kept = [each for each in {noun}s if each.{field} is not None]\n"
    "    return sorted(kept, key=lambda each: each.{other})[:limit]\n",
    "def {verb}_{noun}(store, key):\n    {noun} = store.get(key)\n    if {noun} is None:\n"
    '        raise KeyError(f"no {noun} {{key}}")\n    return {noun}.{field}, {noun}.{other}\n',
    "def {verb}_by_{field}({noun}s):\n    groups = {{}}\n    for {noun} in {noun}s:\n"
    "        groups.setdefault({noun}.{field}, []).append({noun}.{other})\n    return groups\n",
    "def should_{verb}({noun}, now):\n    if {noun}.{field} > {number}:\n"
    '        log.warning("large {field} in %s", {noun}.id)\n    return now > {noun}.{other}\n',
)
_RULES = (
    "Always {verb} the {noun}s before you change their {field}.",
    "The tests for {noun}s are in tests/test_{noun}s.py, and take {number} seconds.",
    "Never store a {noun}'s {field} beside its {other}.",
    "Keep each function that handles {noun}s under {number} lines.",
)
_TOOLS = (
    "read_file(path): Return a file's text.",
    "edit_file(path, old, new): Replace the text `old` with `new` in a file.",
    "run(command): Run a shell command, and return its output.",
    "delegate(task): Give a task to a sub-agent, and return its report.",
)
_CALL_TOKENS, _EDIT_TOKENS, _TITLE_TOKENS = 28, 64, 10
# The shares of the longest prompt that go to the system prompt, and to each file.
_SYSTEM_SHARE, _FILE_SHARE = 0.6, 0.3


class _Project(NamedTuple):
    """The texts of one task. They differ for every seed."""

    system: str
    request: str
    path: str
    source: str
    other_source: str


def coding_task(seed: str, prompt_tokens: float, size: Size, with_helpers: bool) -> Task:
    """Return three turns of one conversation. `with_helpers` puts two other requests between."""
    project = _project(random.Random(seed), size.characters(prompt_tokens))
    old = project.source.split("\n")[0]
    asked = [_message("system", project.system), _message("user", project.request)]
    read = [
        *asked,
        _call("read_file", path=project.path),
        _message("user", f"Result:\n{project.source}\nNow rewrite its first function with types."),
    ]
    edited = [
        *read,
        _call("edit_file", path=project.path, old=old, new=old.replace("):", ") -> object:")),
        _message("user", "Result: the tests pass. What is left?"),
    ]
    title = [_message("system", f"Write a short title for the task {seed}."), asked[1]]
    delegated = [
        _message("system", "You are a sub-agent. Report briefly, and change nothing."),
        _message("user", f"{project.other_source}\nWhich of these functions can raise an error?"),
    ]
    turns = [(asked, _CALL_TOKENS), (read, _EDIT_TOKENS), (edited, _CALL_TOKENS)]
    if with_helpers:
        turns = [turns[0], (title, _TITLE_TOKENS), turns[1], (delegated, _CALL_TOKENS), turns[2]]
    return tuple(Chat(messages=tuple(each), max_tokens=size.tokens(n)) for each, n in turns)


def _project(rng: random.Random, characters: int) -> _Project:
    noun, number = rng.choice(_NOUNS), rng.randrange(10**6)
    system, room = (
        f"Project {number}. Call a tool with one line of JSON.\n",
        _SYSTEM_SHARE * characters,
    )
    for tool in _TOOLS:
        system += f"{tool}\n" if len(system + tool) < room else ""
    system += _filled(rng, _RULES, round(room) - len(system))
    # Code has about half as many characters in a token as prose.
    source, other = (_filled(rng, _FUNCTIONS, round(_FILE_SHARE * characters / 2)) for _ in "ab")
    request = f"src/{noun}s.py lacks type annotations."
    return _Project(system, request, f"src/{noun}s.py", source, other)


def _filled(rng: random.Random, patterns: tuple[str, ...], characters: int) -> str:
    """Fill in patterns until there are this many characters, and cut the rest at a line's end."""
    text = ""
    while len(text) < characters:
        field, other = rng.sample(_FIELDS, 2)
        words = {
            "noun": rng.choice(_NOUNS),
            "verb": rng.choice(_VERBS),
            "number": rng.randint(2, 90),
        }
        text += rng.choice(patterns).format(field=field, other=other, **words) + "\n"
    return text[: text.find("\n", max(0, characters - 1)) + 1]


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _call(tool: str, **arguments: str) -> Message:
    return _message("assistant", json.dumps({"tool": tool, **arguments}))
