"""Starts engines for a runner, and avoids a reload when consecutive steps need the same one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from inferenceos.engines import Build, Launch, Server
from inferenceos.errors import EngineFailure
from inferenceos.measure.stress import free_on_gpus
from inferenceos.options import Timeouts


@dataclass
class Load:
    build: Build
    launch: Launch
    server: Server
    free_before: list[int | None]
    """Each GPU's free bytes before the load."""
    stopping: contextlib.ExitStack
    was_already_running: bool = False
    """Whether it was started before the step that now uses it."""
    is_used: bool = False
    """Whether an earlier step has sent it requests."""


class Loader:
    """Holds at most one idle engine. It is stopped before any other starts, to free its memory."""

    def __init__(self) -> None:
        self.loads = 0
        """How many engines were started, including those that failed to load."""
        self._idle: Load | None = None
        self._is_keeping = False

    def close(self) -> None:
        if idle := self._idle:
            self._idle = None
            idle.stopping.close()

    def preload(self, build: Build, launch: Launch, timeouts: Timeouts) -> None:
        """Start the engine for the next step. If that fails, the step will report it."""
        self.close()
        with contextlib.suppress(EngineFailure):
            self._idle = self._start(build, launch, timeouts)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Leave each engine running after its step, in case the next step can use it."""
        self._is_keeping = True
        try:
            yield
        finally:
            self._is_keeping = False
            self.close()

    @contextlib.contextmanager
    def load(self, build: Build, launch: Launch, timeouts: Timeouts, fresh: bool) -> Iterator[Load]:
        """With `fresh`, the engine must not have answered any request yet."""
        load = self._idle
        if load and (load.build, load.launch) == (build, launch) and not (fresh and load.is_used):
            self._idle, load.was_already_running = None, True
        else:
            self.close()
            load = self._start(build, launch, timeouts)
        with load.stopping as stopping:
            yield load
            if self._is_keeping:
                self.close()
                self._idle, load.stopping, load.is_used = load, stopping.pop_all(), True

    def _start(self, build: Build, launch: Launch, timeouts: Timeouts) -> Load:
        self.loads += 1
        free_before, stopping = free_on_gpus(), contextlib.ExitStack()
        server = stopping.enter_context(build.serve(launch, timeouts))
        return Load(build, launch, server, free_before, stopping)
