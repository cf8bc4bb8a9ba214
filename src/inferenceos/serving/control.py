"""The protocol by which other commands control a running `start`, with a separate key."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import psutil

from inferenceos.engines import Loaded
from inferenceos.engines.connection import Connection
from inferenceos.errors import EngineFailure
from inferenceos.machine.owned import ProcessId, owners
from inferenceos.options import HARD_CAP_SECONDS, Timeouts
from inferenceos.record import Record
from inferenceos.serving.traffic import Sample
from inferenceos.setup import Setup

CONTROL_PATH = "/_inferenceos/"
State = Literal["serving", "recovering", "paused", "unrecoverable", "stopped"]
_LEAST_PAUSE_SECONDS, _PAUSE_SLACK = 120, 3


class Address(Record):
    url: str
    key: str


class Served(Record):
    model_path: str
    manifest: str | None = None
    workload: str
    setup: Setup
    pinned: bool = False
    """Whether this is a deployment or a reviewed profile, whose setup must not change."""


class Status(Record):
    state: State
    served: Served
    engine: ProcessId | None
    loaded: Loaded
    load_seconds: float
    in_flight: int
    samples: tuple[Sample, ...] = ()
    failure: str | None = None


class Approval(Record):
    """Permission to pause one engine process, serving one setup, once before `lapses_at`."""

    proposal: str
    setup: Setup
    """The setup, including its context, that was being served when the proposal was made."""
    candidate: Setup
    engine: ProcessId
    lapses_at: float


class Pause(Record):
    approval: Approval
    holder: ProcessId
    seconds: float
    """The service resumes by itself after this long, or as soon as `holder` exits."""


class Resume(Record):
    proposal: str
    keep: bool


def pause_seconds(expected_seconds: float) -> float:
    return min(HARD_CAP_SECONDS, _LEAST_PAUSE_SECONDS + _PAUSE_SLACK * expected_seconds)


def keys_dir(data_dir: Path) -> Path:
    return data_dir / "keys"


class Remote:
    def __init__(self, address: Address, timeouts: Timeouts) -> None:
        self.url = address.url
        timeout = 2 * timeouts.load_seconds + timeouts.stall_seconds
        self._http = Connection(address.url, address.key, timeout)

    def status(self, after: int = 0) -> Status:
        return self._call("status", after=after)

    @contextlib.contextmanager
    def paused(self, approval: Approval, expected_seconds: float) -> Iterator[None]:
        """Pause the service for the block. The old setup resumes unless `keep` is called."""
        holder = ProcessId.of(psutil.Process())
        pause = Pause(approval=approval, holder=holder, seconds=pause_seconds(expected_seconds))
        self._call("pause", **pause.model_dump(mode="json"))
        try:
            yield
        finally:
            with contextlib.suppress(EngineFailure):  # The service has already resumed.
                self._call("resume", proposal=approval.proposal, keep=False)

    def keep(self, approval: Approval) -> None:
        """Resume with the candidate. If it fails to start, restore the old setup and raise."""
        self._call("resume", proposal=approval.proposal, keep=True)

    def _call(self, name: str, **body: object) -> Status:
        with self._http.failures():
            return Status.model_validate(self._http.post(CONTROL_PATH + name, **body))


def running_services(data_dir: Path, timeouts: Timeouts) -> list[tuple[Remote, Status]]:
    found = []
    for path, owner in sorted(owners(keys_dir(data_dir)), key=lambda pair: -pair[1].started):
        if path.suffix == ".service" and not owner.is_gone():
            with contextlib.suppress(OSError, ValueError, EngineFailure):
                remote = Remote(Address.model_validate_json(path.read_bytes()), timeouts)
                found.append((remote, remote.status()))
    return found
