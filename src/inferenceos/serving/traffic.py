"""What the gateway and the supervisor share: where requests go, and how they went."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from inferenceos.engines import Server, Timing
from inferenceos.record import Record
from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.suspects import Suspects

_KEPT_SAMPLES = _KEPT_ABANDONED = 256
_LEAST_TOKENS = 8


class Sample(Record):
    """One answer's speed. It has no text."""

    number: int
    at: float
    depth: int
    token_seconds: float
    seconds: float


@dataclass(eq=False)
class Ticket:
    """One request's visit to one engine."""

    server: Server
    request: ClientRequest
    number: int = 0
    outcome: Literal["unsent", "abandoned", "broken", "refused", "answered"] = "unsent"
    """What becomes of the request if it leaves now."""
    timing: Timing | None = None
    heard_at: float | None = None
    """Once the answer has begun, since when it has waited for the engine."""
    waits_for_client: bool = False

    @property
    def digests(self) -> set[str]:
        """The request's digest, if it could be what ends the engine."""
        is_unfinished = self.outcome in ("abandoned", "broken")
        return {self.request.digest} if is_unfinished and self.request.body else set()


class Traffic:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._server: Server | None = None
        self._samples: deque[Sample] = deque(maxlen=_KEPT_SAMPLES)
        self._tickets: set[Ticket] = set()
        self._abandoned: deque[str] = deque(maxlen=_KEPT_ABANDONED)
        """Digests of the requests whose clients have left since the engine last answered."""
        self._broken: list[set[str]] = []
        self._entered = self._last_alone = 0
        self.answered = 0
        self.suspects = Suspects()
        self.refusal: str | None = None
        """Once set, no request will ever be served."""

    @property
    def is_open(self) -> bool:
        return self._server is not None

    @property
    def server(self) -> Server | None:
        """None while requests are held."""
        with self._changed:
            return None if self._broken else self._server

    @property
    def in_flight(self) -> int:
        return len(self._tickets)

    @property
    def breaks(self) -> int:
        """How many connections broke. Requests are held until the supervisor has seen to them."""
        return len(self._broken)

    def waiting_for_engine(self) -> list[Ticket]:
        with self._changed:
            return [ticket for ticket in self._tickets if not ticket.waits_for_client]

    def open(self, server: Server) -> None:
        self._server = server

    def hold(self) -> None:
        with self._changed:
            self._server = None

    def drain(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._tickets, seconds)

    def excuse(self, breaks: int) -> None:
        """Forget the first breaks, since the engine has been seen to outlive them."""
        with self._changed:
            del self._broken[:breaks]

    def blame_loss(self) -> bool:
        """Hold requests, suspect the unfinished ones, and say whether there were any."""
        with self._changed:
            in_flight = [each.digests for each in self._tickets if each.server is self._server]
            digests = set(self._abandoned).union(*self._broken, *in_flight)
            self.suspects.blame(digests)
            self._server = None
            self._abandoned.clear()
            self._broken.clear()
            return bool(digests)

    def enter(self, server: Server, request: ClientRequest) -> Ticket | None:
        """None if that engine no longer takes requests."""
        with self._changed:
            if server is not self.server:
                return None
            self._entered += 1
            self._last_alone = 0 if self._tickets else self._entered
            self._tickets.add(ticket := Ticket(server, request, self._entered))
            return ticket

    def leave(self, ticket: Ticket) -> None:
        with self._changed:
            self._tickets.remove(ticket)
            self._changed.notify_all()
            if ticket.outcome == "answered":
                self._count_answer(ticket)
            elif ticket.server is self._server and ticket.outcome == "broken":
                self._broken.append(ticket.digests)
            elif ticket.server is self._server:
                self._abandoned += ticket.digests

    def _count_answer(self, ticket: Ticket) -> None:
        self.suspects.clear(ticket.request)
        if not ticket.request.model_route:
            return
        self.answered += 1
        self._abandoned.clear()
        timing = ticket.timing
        # Requests that share the engine slow each other, which is no fault.
        if timing and timing.tokens >= _LEAST_TOKENS and ticket.number == self._last_alone:
            self._samples.append(
                Sample(
                    number=ticket.number,
                    at=time.monotonic(),
                    depth=timing.depth,
                    token_seconds=timing.seconds / timing.tokens,
                    seconds=timing.seconds,
                )
            )

    def samples(self, after: int) -> list[Sample]:
        with self._changed:
            return [sample for sample in self._samples if sample.number > after]

    def forget_samples(self) -> None:
        with self._changed:
            self._samples.clear()
