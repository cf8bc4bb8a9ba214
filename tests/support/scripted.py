"""A scripted clock and a calm machine, for tests on the stand-in engine.

The stand-in answers at once, and says in each event when it would have sent it. The product's
clock moves only by those times, so a busy machine changes no result. As a program, this file runs
the command line under the same script.
"""

import json
import threading

import httpx

from inferenceos import clock
from inferenceos.engines.connection import Connection
from inferenceos.engines.llamacpp.server import LlamaServer
from inferenceos.machine import readings, throughput, usage

LOAD_SECONDS = 0.05


class ScriptedClock:
    def __init__(self):
        self._seconds, self._lock = 0.0, threading.Lock()

    def now(self):
        self.sleep(1e-9)  # No two readings of a real clock are the same.
        return self._seconds

    def sleep(self, seconds):
        with self._lock:
            self._seconds += seconds


def script_the_machine(replace):
    """`replace` works like `setattr`."""
    scripted = ScriptedClock()
    real_stream, real_wait = Connection.stream, LlamaServer.wait_until_ready

    def stream(connection, path, body, limit_seconds):
        lines = [line for _, line in real_stream(connection, path, body, None) if "{" in line]
        arrivals = [(json.loads(line.removeprefix("data: "))["at"], line) for line in lines]
        seconds, limit = arrivals[-1][0] if arrivals else 0, limit_seconds or 600
        scripted.sleep(min(seconds, limit))
        if seconds > limit:
            raise httpx.ReadTimeout("too slow")
        return arrivals

    def wait_until_ready(server):
        real_wait(server)
        server.load_seconds = LOAD_SECONDS
        scripted.sleep(LOAD_SECONDS)

    calm = readings.Reading(power_source="mains", foreign_load=0.0)
    replace(clock, "now", scripted.now)
    replace(clock, "sleep", scripted.sleep)
    replace(Connection, "stream", stream)
    replace(LlamaServer, "wait_until_ready", wait_until_ready)
    replace(readings.Meter, "read", lambda _: calm)
    replace(usage._Counters, "of", lambda _: usage._Counters(0.0, 0.0, 0.0, 0.0))
    replace(throughput, "measure_bandwidth", lambda _: 20e9)
    replace(throughput, "measure_arithmetic", lambda: 100e9)


if __name__ == "__main__":
    from inferenceos.cli import main

    script_the_machine(setattr)
    main()
