"""Holds the engine flags, terminal and output mode of one run of the command line."""

import json
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from inferenceos.errors import BadInput

if TYPE_CHECKING:
    from pydantic import BaseModel

    from inferenceos.cli.terminal import Terminal


@dataclass
class Invocation:
    flags: list[str]
    """The arguments that followed `--`."""
    as_json: bool
    printed: bool = False
    exit_status: int = 0

    @cached_property
    def terminal(self) -> "Terminal":
        from inferenceos.cli.terminal import Terminal

        return Terminal(results_to_stderr=self.as_json)

    def refuse_flags(self) -> None:
        if self.flags:
            raise BadInput("This command takes no engine flags after `--`.")

    def finish(self, result: "BaseModel", one_line: bool = False) -> None:
        self.terminal.quiet()
        self.printed = True
        if self.as_json:
            print(
                json.dumps(result.model_dump(mode="json"), indent=None if one_line else 2),
                flush=True,
            )
        else:
            self.terminal.show(result)
        if report := getattr(result, "report", None):
            self.terminal.say(f"Report: {report}")

    def close(self) -> None:
        if "terminal" in vars(self):
            self.terminal.quiet()


current: ContextVar[Invocation] = ContextVar("invocation")
