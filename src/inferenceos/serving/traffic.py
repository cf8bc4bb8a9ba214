"""The state that the gateway and supervisor share: the current engine and its requests."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from inferenceos.engines import Server, Timing
from inferenceos.record import Record
from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.draft_sizer import DraftSizer
from inferenceos.serving.prompt_cache.cache import PromptCache
from inferenceos.serving.suspects import Suspects

_KEPT_SAMPLES = _KEPT_ABANDONED = 256
# Shorter answers give no reliable decode speed.
_LEAST_TOKENS = 8


class Sample(Record):
    """The decode speed of one answer, without any of its text."""

    number: int
    at: float
    depth: int
    token_seconds: float
    seconds: float


@dataclass(eq=False)
class Ticket:
    """Tracks one attempt to send a request to an engine."""

    server: Server
    request: ClientRequest
    number: int = 0
    outcome: Literal["unsent", "abandoned", "broken", "refused", "answered"] = "unsent"
    """The outcome that is recorded if the attempt ends now."""
    timing: Timing | None = None
    calls_tool: bool = False
    last_chunk_at: float | None = None
    """When the wait for the engine's next chunk began, or None before the first chunk."""
    waits_for_client: bool = False

    @property
    def digests(self) -> set[str]:
        """The request's digest if it could have crashed the engine, or else an empty set."""
        is_unfinished = self.outcome in ("abandoned", "broken")
        return {self.request.digest} if is_unfinished and self.request.body else set()


class Traffic:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._server: Server | None = None
        self._samples: deque[Sample] = deque(maxlen=_KEPT_SAMPLES)
        self._tickets: set[Ticket] = set()
        self._abandoned: deque[str] = deque(maxlen=_KEPT_ABANDONED)
        """Digests of the requests whose clients disconnected since the engine last answered."""
        self._broken: list[set[str]] = []
        self._entered = self._last_alone = 0
        self.answered = 0
        self.suspects = Suspects()
        self.sizer: DraftSizer | None = None
        self.prompt_cache: PromptCache | None = None
        self.refusal: str | None = None
        """The message with which all requests are refused, once the service has ended or failed."""

    @property
    def is_open(self) -> bool:
        return self._server is not None

    @property
    def server(self) -> Server | None:
        """The engine that takes requests, or None while requests are held."""
        with self._changed:
            return None if self._broken else self._server

    @property
    def in_flight(self) -> int:
        return len(self._tickets)

    @property
    def breaks(self) -> int:
        """How many engine connections broke. Requests wait until the supervisor checks them."""
        return len(self._broken)

    def waiting_for_engine(self) -> list[Ticket]:
        with self._changed:
            return [ticket for ticket in self._tickets if not ticket.waits_for_client]

    def open(self, server: Server, sizer: DraftSizer | None = None) -> None:
        self.sizer, self._server = sizer, server

    def hold(self) -> None:
        with self._changed:
            self._server = None

    def drain(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._tickets, seconds)

    def excuse(self, breaks: int) -> None:
        """Forget the oldest `breaks` broken connections, because the engine is still healthy."""
        with self._changed:
            del self._broken[:breaks]

    def blame_loss(self) -> bool:
        """Hold new requests and mark unfinished ones as suspects. Return True if any were."""
        with self._changed:
            in_flight = [each.digests for each in self._tickets if each.server is self._server]
            digests = set(self._abandoned).union(*self._broken, *in_flight)
            self.suspects.blame(digests)
            self._server = None
            self._abandoned.clear()
            self._broken.clear()
            return bool(digests)

    def enter(self, server: Server, request: ClientRequest) -> Ticket | None:
        """Register a request, or return None if that engine no longer takes requests."""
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
        # Concurrent requests slow each other, so only one that ran alone is sampled.
        ran_alone = ticket.number == self._last_alone
        if timing and timing.seconds and timing.tokens >= _LEAST_TOKENS and ran_alone:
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
