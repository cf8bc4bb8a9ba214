"""The interface through which the library reports progress and asks questions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pydantic import BaseModel

from inferenceos import clock

Advance = Callable[[float, float | None], None]
"""A callback that takes the amount done, and the total if that is known."""


class Dialogue:
    """The default dialogue prints nothing and answers no. The command line subclasses it."""

    can_ask = False
    waited_seconds = 0.0
    """The time spent waiting for the user or for another command."""

    changes: tuple[str, ...] = ()
    """What this command has changed so far, for the message after an interruption."""

    def note_change(self, sentence: str) -> None:
        self.changes = tuple(dict.fromkeys((*self.changes, sentence)))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = clock.now()
        try:
            yield
        finally:
            self.waited_seconds += clock.now() - started

    def say(self, text: str) -> None:
        """Show a message that stays on the screen."""

    def status(self, text: str, seconds_left: float | None = None) -> None:
        """Replace the status line, which says what is happening now."""

    def show(self, record: BaseModel) -> None:
        """Show the evidence that the user needs for the next questions."""

    @contextmanager
    def progress(self, title: str) -> Iterator[Advance]:
        yield lambda _done, _total: None

    def ask(self, question: str, seconds: float | None = None) -> bool:
        """Ask a yes-or-no question. Return False if there is no answer within `seconds`."""
        return False

    def choose(self, question: str, options: Sequence[str]) -> int | None:
        return None
