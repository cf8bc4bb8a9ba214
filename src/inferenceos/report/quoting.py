"""Writes a command line in the syntax of each tool that can run it."""

import json
import math
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from inferenceos.errors import BadInput

Environment = Mapping[str, str]


def shell(command: Sequence[str], environment: Environment) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return " ".join([*variables, shlex.join(command)]) + "\n"


def powershell(command: Sequence[str], environment: Environment) -> str:
    def quoted(text: str) -> str:
        # PowerShell treats typographic single quotes like the plain one.
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"

    variables = [f"$env:{name} = {quoted(value)}; " for name, value in environment.items()]
    return "".join(variables) + " ".join(["&", *map(quoted, command)]) + "\n"


def systemd(
    command: Sequence[str], environment: Environment, name: str, key_variable: str | None
) -> str:
    def quoted(text: str) -> str:
        text = re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%")
        return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda c: f"\\x{ord(c[0]):02x}", text) + '"'

    # systemd refuses a quote or backslash in the program's path but not in an argument, so such a
    # program is started through sh.
    launcher = ["/bin/sh", "-c", 'exec "$@"', "sh"] * bool(re.search(r"[^\w/ .+-]", command[0]))
    words = (quoted(word).replace("$", "$$") for word in (*launcher, *command))
    key_lines = (
        [
            f"# For a key, put {key_variable}=... in this file, and let only yourself read it.",
            "EnvironmentFile=-%h/.config/llama-server.env",
        ]
        if key_variable
        else ["# For a key, add --api-key-file FILE to ExecStart."]
    )
    lines = [
        "[Unit]",
        f"Description=llama-server for {name}",
        "",
        "[Service]",
        *key_lines,
        *(f"Environment={quoted(f'{key}={value}')}" for key, value in environment.items()),
        f"ExecStart={' '.join(words)}",
        "Restart=on-failure",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def llama_swap(command: Sequence[str], environment: Environment, name: str, windows: bool) -> str:
    import yaml

    _refuse(command, r"\$\{|[\r\n]", "llama-swap's configuration")
    line = subprocess.list2cmdline(command) if windows else shlex.join(command)
    entry: dict[str, object] = {"cmd": line + " --port ${PORT}"}
    if environment:
        entry["env"] = [f"{key}={value}" for key, value in environment.items()]
    return yaml.safe_dump({"models": {name: entry}}, width=math.inf)


def preset(options: Sequence[Sequence[str]], name: str) -> str:
    """Write a llama-server preset. Each option is a flag followed by its values."""
    _refuse([word for each in options for word in each], r"[;#\r\n]|^\s|\s$", "a preset")
    flags = [flag for flag, *_ in options]
    if odd := next((f for f, *values in options if values[1:] or flags.count(f) > 1), None):
        raise BadInput(
            f"A preset holds one value for each flag, and {odd} has more. Use `command`."
        )
    lines = (f"{flag.lstrip('-')} = {values[0] if values else 'true'}" for flag, *values in options)
    return "\n".join(["version = 1", "", f"[{name}]", *lines]) + "\n"


def modelfile(source: str, parameters: Mapping[str, object]) -> Iterator[str]:
    _refuse([source], r'"""|"$|[^\S ]', "a Modelfile")
    yield f'FROM """{source}"""' if '"' in source else f'FROM "{source}"'
    yield from (f"PARAMETER {name} {json.dumps(value)}" for name, value in parameters.items())


def _refuse(words: Sequence[str], pattern: str, tool: str) -> None:
    for word in words:
        if found := re.search(pattern, word):
            raise BadInput(
                f"There is no way to write {found[0]!r} in {tool}, and {word} has it. Rename it, "
                "or export as `command`."
            )
