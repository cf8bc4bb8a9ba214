"""Puts a gateway in front of a trial's engine, so that a draft policy is timed as it is served."""

import contextlib
import secrets
from collections.abc import Iterator

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Endpoint, Server
from inferenceos.engines.attach import attach
from inferenceos.engines.process import LOOPBACK, listening_on
from inferenceos.options import Timeouts
from inferenceos.serving.draft_sizer import sizer_for
from inferenceos.serving.gateway.proxy import Gateway
from inferenceos.serving.traffic import Traffic
from inferenceos.setup import Setup
from inferenceos.units import GIB


@contextlib.contextmanager
def behind_gateway(
    server: Server, setup: Setup, build: Build, timeouts: Timeouts
) -> Iterator[Endpoint]:
    traffic, key = Traffic(), secrets.token_urlsafe(32)
    traffic.open(server, sizer_for(setup, build))
    gateway = Gateway(traffic, key, secrets.token_urlsafe(32), lambda *_: "", GIB, Dialogue())
    with listening_on(0) as listener, gateway.listening(listener):
        address = f"{LOOPBACK}:{listener.getsockname()[1]}"
        with attach(address, key, None, timeouts, Dialogue()) as attached:
            attached.endpoint.loaded = server.loaded
            yield attached.endpoint
