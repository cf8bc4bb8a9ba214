"""Distinguishes a dead or hung engine from one that is only slow."""

import time

from inferenceos.engines import Server
from inferenceos.errors import EngineFailure
from inferenceos.machine.usage import cpu_seconds, process_tree
from inferenceos.serving.traffic import Traffic

_PROBE_SECONDS = 2
# Above this CPU use the engine counts as working. Health checks take far less.
_WORKING_CPUS = 0.01


class Liveness:
    def __init__(
        self, server: Server, traffic: Traffic, hang_seconds: float, stall_seconds: float
    ) -> None:
        self._server, self._traffic = server, traffic
        self._hang_seconds, self._stall_seconds = hang_seconds, stall_seconds
        self._processes = process_tree(server.process)
        self._probed_at = self._responsive_at = self._progress_at = time.monotonic()
        self._cpu, self._answered = cpu_seconds(self._processes) or 0.0, traffic.answered

    def loss(self) -> str | None:
        """Return why the engine counts as lost, or None if it is alive."""
        try:
            self._server.check_alive()
        except EngineFailure as error:
            return str(error)
        if not self._server.process.is_running():
            return "The engine's PID now belongs to another process."
        hang_seconds, now = self._hang_seconds, time.monotonic()
        if (elapsed := now - self._probed_at) < min(_PROBE_SECONDS, hang_seconds / 4):
            return None
        cpu, traffic = cpu_seconds(self._processes) or 0.0, self._traffic
        waiting = traffic.waiting_for_engine()
        last_chunk_at = max(
            (each.last_chunk_at for each in waiting if each.last_chunk_at), default=None
        )
        # A long gap between probes means that the machine slept, not that the engine hung.
        slept = elapsed > hang_seconds + 2 * _PROBE_SECONDS
        busy = cpu - self._cpu > _WORKING_CPUS * elapsed or traffic.answered != self._answered
        busy = busy or slept or (last_chunk_at or 0) > self._probed_at
        if busy or self._server.is_healthy():
            self._responsive_at = now
        if busy or not waiting:
            self._progress_at = now
        self._probed_at, self._cpu, self._answered = now, cpu, traffic.answered
        stall = self._stall_seconds
        if now - self._responsive_at > hang_seconds:
            return f"The engine hung: it has neither worked nor answered for {hang_seconds:.0f} s."
        # The engine may be waiting for a GPU or RPC workers, which uses no CPU time.
        if not slept and now - min(self._progress_at, last_chunk_at or now) > stall:
            return f"The engine hung: its requests have not moved for {stall:.0f} s."
        return None
