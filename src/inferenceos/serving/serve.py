"""Serves a setup on loopback for as long as a block runs."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inferenceos.cards import check_effect, launch_for
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Server
from inferenceos.engines.process import free_port
from inferenceos.engines.protocol import Timeouts
from inferenceos.record import Record
from inferenceos.serving.choice import choose
from inferenceos.serving.keys import key_file
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import open_store


class Ready(Record):
    url: str
    key_file: str
    engine_pid: int
    model: str
    setup: Setup
    tuned: bool


@dataclass
class Service:
    ready: Ready
    _server: Server
    clean_shutdown: bool | None = None
    """Known once the block has ended."""

    def wait(self) -> None:
        """Returns never; raises EngineFailure if the engine is lost."""
        while True:
            self._server.check_alive()
            time.sleep(0.5)


@contextlib.contextmanager
def serve(settings: Settings, flags: Sequence[str], dialogue: Dialogue) -> Iterator[Service]:
    port = free_port(settings.port)
    with key_file(settings) as (key, path):
        with open_store(settings.data_dir) as store:
            choice = choose(settings, flags, store, dialogue)
        setup, build = choice.setup, choice.build
        launch = launch_for(setup, build, choice.model, setup.context)
        timeouts = Timeouts(settings.load_timeout_seconds, settings.stall_timeout_seconds)
        dialogue.status(f"Loading {choice.model.path.name}")
        with build.serve(launch, timeouts, port, key) as server:
            check_effect(setup, choice.model, server.loaded, trusted=setup)
            ready = Ready(
                url=server.url,
                key_file=str(path),
                engine_pid=server.process.pid,
                model=str(choice.model.path),
                setup=setup,
                tuned=choice.saved is not None,
            )
            service = Service(ready, server)
            try:
                yield service
            finally:
                service.clean_shutdown = server.stop()
