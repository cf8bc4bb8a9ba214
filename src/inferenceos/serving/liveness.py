"""Tells an engine that is gone or hung from one that is merely slow."""

import time

from inferenceos.engines import Server
from inferenceos.errors import EngineFailure
from inferenceos.machine.usage import cpu_seconds, family
from inferenceos.serving.traffic import Traffic

_PROBE_SECONDS = 2
_WORKING_CPUS = 0.01  # Answering our probes takes far less.


class Liveness:
    def __init__(
        self, server: Server, traffic: Traffic, hang_seconds: float, stall_seconds: float
    ) -> None:
        self._server, self._traffic = server, traffic
        self._hang_seconds, self._stall_seconds = hang_seconds, stall_seconds
        self._family = family(server.process)
        self._probed = self._answering = self._working = time.monotonic()
        self._cpu, self._answered = cpu_seconds(self._family) or 0.0, traffic.answered

    def loss(self) -> str | None:
        """Why the engine counts as lost, if it does."""
        try:
            self._server.check_alive()
        except EngineFailure as error:
            return str(error)
        if not self._server.process.is_running():
            return "The engine's PID now belongs to another process."
        patience, now = self._hang_seconds, time.monotonic()
        if (elapsed := now - self._probed) < min(_PROBE_SECONDS, patience / 4):
            return None
        cpu, traffic = cpu_seconds(self._family) or 0.0, self._traffic
        waiting = traffic.waiting_for_engine()
        heard = max((each.heard_at for each in waiting if each.heard_at), default=None)
        # After the machine has slept, the silence was ours too.
        slept = elapsed > patience + 2 * _PROBE_SECONDS
        busy = cpu - self._cpu > _WORKING_CPUS * elapsed or traffic.answered != self._answered
        busy = busy or slept or (heard or 0) > self._probed
        if busy or self._server.is_healthy():
            self._answering = now
        if busy or not waiting:
            self._working = now
        self._probed, self._cpu, self._answered = now, cpu, traffic.answered
        stall = self._stall_seconds
        if now - self._answering > patience:
            return f"The engine hung: it has neither worked nor answered for {patience:.0f} s."
        # It may be waiting on a device or on RPC workers, with no CPU time to show for it.
        if not slept and now - min(self._working, heard or now) > stall:
            return f"The engine hung: its requests have not moved for {stall:.0f} s."
        return None
