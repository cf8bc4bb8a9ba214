"""What the gateway's thread and the engine's keeper share: where requests go, and how they went."""

import threading
import time
from collections import deque

from inferenceos.engines import Server, Timing
from inferenceos.record import Record

_KEPT_SAMPLES = 256
_LEAST_TOKENS = 8


class Sample(Record):
    """One answer's speed. It has no text."""

    number: int
    at: float
    depth: int
    token_seconds: float
    seconds: float


class Traffic:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._server: Server | None = None
        self._samples: deque[Sample] = deque(maxlen=_KEPT_SAMPLES)
        self._entered = self._last_alone = 0
        self.in_flight = self.answered = 0
        self.silent_since: dict[object, float] = {}
        """For each stream that has begun, since when it has waited for the engine."""
        self.refusal: str | None = None
        """Once set, no request will ever be served."""

    @property
    def is_open(self) -> bool:
        return self._server is not None

    def open(self, server: Server) -> None:
        self._server = server

    def hold(self) -> None:
        with self._changed:
            self._server = None

    def drain(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.in_flight, seconds)

    def enter(self) -> tuple[Server, int] | None:
        """The engine and a ticket, or None while requests are held."""
        with self._changed:
            if self._server is None:
                return None
            self._entered += 1
            self._last_alone = 0 if self.in_flight else self._entered
            self.in_flight += 1
            return self._server, self._entered

    def leave(self, ticket: int, answered: bool = False, timing: Timing | None = None) -> None:
        with self._changed:
            self.in_flight -= 1
            self.answered += answered
            # Requests that share the engine slow each other, which is no fault.
            if timing and timing.tokens >= _LEAST_TOKENS and ticket == self._last_alone:
                self._samples.append(
                    Sample(
                        number=ticket,
                        at=time.monotonic(),
                        depth=timing.depth,
                        token_seconds=timing.seconds / timing.tokens,
                        seconds=timing.seconds,
                    )
                )
            self._changed.notify_all()

    def samples(self, after: int) -> list[Sample]:
        with self._changed:
            return [sample for sample in self._samples if sample.number > after]

    def forget_samples(self) -> None:
        with self._changed:
            self._samples.clear()
