"""How the library speaks to whoever runs it, without printing anything itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pydantic import BaseModel

from inferenceos import clock

Advance = Callable[[float, float | None], None]
"""Reports how much is done, and out of how much if that is known."""


class Dialogue:
    """Says nothing and agrees to nothing. The command line overrides every method."""

    can_ask = False
    waited_seconds = 0.0
    """On the user, or on another command."""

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
        """Tells the user something worth keeping on the screen."""

    def status(self, text: str, seconds_left: float | None = None) -> None:
        """Replaces the line that says what is happening now."""

    def show(self, record: BaseModel) -> None:
        """Presents the evidence for the questions that follow."""

    @contextmanager
    def progress(self, title: str) -> Iterator[Advance]:
        yield lambda _done, _total: None

    def ask(self, question: str, seconds: float | None = None) -> bool:
        """No answer in that time is a no."""
        return False

    def choose(self, question: str, options: Sequence[str]) -> int | None:
        return None
