"""Shows messages and live progress in a terminal, and asks the user questions."""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from pydantic import BaseModel
from rich.console import Console
from rich.live import Live
from rich.text import Text

from inferenceos.cli.layout import plain
from inferenceos.dialogue import Advance, Dialogue
from inferenceos.units import duration_text


class _Messages(Console):
    """A console that ignores write errors, so a closed pipe or full disk cannot stop serving."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def tell(self, text: Text) -> None:
        # Let the terminal wrap long lines, so that a path can be copied whole.
        with contextlib.suppress(OSError):
            self.print(text, soft_wrap=True)


class Terminal(Dialogue):
    def __init__(self, results_to_stderr: bool) -> None:
        self._messages = _Messages(stderr=True, highlight=False)
        self._results = self._messages if results_to_stderr else Console(highlight=False)
        self.can_ask = bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())
        self._live: Live | None = None
        self._status = ""
        self._reader: threading.Thread | None = None
        self._typed: list[bytes] = []
        self._due: float | None = None
        self._shown: BaseModel | None = None

    def say(self, text: str) -> None:
        logging.getLogger("inferenceos").info(text, extra={"shown": True})
        self._messages.tell(plain(text))

    def status(self, text: str, seconds_left: float | None = None) -> None:
        is_new = text != self._status
        self._status = text
        self._due = None if seconds_left is None else time.monotonic() + seconds_left
        if not self._messages.is_terminal:
            if is_new:
                self._messages.tell(self._status_line())
        elif self._live is None:
            # One redraw a second takes no measurable time from the engine.
            self._live = Live(
                get_renderable=self._status_line,
                console=self._messages,
                refresh_per_second=1,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start(refresh=True)

    def _status_line(self) -> Text:
        left = None if self._due is None else max(0.0, self._due - time.monotonic())
        return plain(self._status + (f" (about {duration_text(left)} left)" if left else ""), "dim")

    def quiet(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def show(self, record: BaseModel) -> None:
        from inferenceos.cli.views import render

        self.quiet()
        if record is not self._shown:
            self._shown = record
            for part in render(record):
                self._results.print(part, soft_wrap=isinstance(part, Text))

    @contextlib.contextmanager
    def progress(self, title: str) -> Iterator[Advance]:
        from rich.progress import Progress

        self.quiet()
        bar = Progress(
            console=self._messages, transient=True, disable=not self._messages.is_terminal
        )
        self.say(title)
        with bar:
            task = bar.add_task("", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)

    def ask(self, question: str, seconds: float | None = None) -> bool:
        while self.can_ask:
            answer = self._answer(f"{question} [y/n] ", seconds)
            if answer is None or answer in ("y", "yes", "n", "no"):
                return answer in ("y", "yes")
        return False

    def choose(self, question: str, options: Sequence[str]) -> int | None:
        if not self.can_ask:
            return None
        for number, option in enumerate(options, 1):
            self.say(f"{number:3}. {option}")
        while (answer := self._answer(f"{question} [1-{len(options)}] ")) is not None:
            if answer.isdecimal() and 1 <= int(answer) <= len(options):
                return int(answer) - 1
        return None

    def _answer(self, prompt: str, seconds: float | None = None) -> str | None:
        """Read one answer. Return None at the end of input, or on a timeout."""
        self.quiet()
        # A timed question appears without warning, so discard anything typed before it.
        if seconds:
            from inferenceos.machine import host

            host.discard_typed_input()
        self._messages.print(plain(prompt, "bold"), end="", soft_wrap=True)
        with self.waiting():
            # Discard a line that was typed for an earlier question after it timed out.
            if self._reader is None or not self._reader.is_alive():
                self._typed = typed = list[bytes]()
                self._reader = threading.Thread(
                    target=lambda: typed.append(os.read(sys.stdin.fileno(), 1024)), daemon=True
                )
                self._reader.start()
            deadline = time.monotonic() + (seconds or math.inf)
            while self._reader.is_alive() and time.monotonic() < deadline:
                self._reader.join(0.1)  # On Windows, Ctrl+C does not interrupt a long wait.
        if not any(self._typed):
            self.say("")
            return None
        return self._typed[0].decode(errors="replace").strip().lower()
