"""Serves a setup on loopback for as long as a block runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.engines.process import LOOPBACK, listening_on
from inferenceos.errors import EngineFailure
from inferenceos.machine import host
from inferenceos.machine.owned import owned_path, remove, sweep
from inferenceos.record import Record
from inferenceos.serving.choice import Choice, choose
from inferenceos.serving.control import Address, Remote, keys_dir
from inferenceos.serving.keeper import Keeper
from inferenceos.serving.recorder import recording
from inferenceos.settings import Settings
from inferenceos.setup import Setup
from inferenceos.store import open_store
from inferenceos.store.keys import new_key, read_key
from inferenceos.store.reports import clean_reports
from inferenceos.units import MIB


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
    keeper: Keeper
    remote: Callable[[], Remote]
    leftovers: list[Path] = field(default_factory=list)
    """Private files that could not be deleted."""
    clean_shutdown: bool | None = None
    """Known once the block has ended."""

    def wait(self) -> None:
        """Returns never; raises EngineFailure if the engine is lost for good."""
        while not self.keeper.failed.wait(0.5):  # On Windows, Ctrl+C does not end a longer wait.
            pass
        raise EngineFailure(self.keeper.traffic.refusal)


def serve(
    settings: Settings, flags: Sequence[str], dialogue: Dialogue, record: Path | None = None
) -> contextlib.AbstractContextManager[Service]:
    def saved_setup() -> Choice:
        with open_store(settings.data_dir) as store:
            return choose(settings, flags, store, dialogue)

    return serve_choice(saved_setup, settings, dialogue, record)


@contextlib.contextmanager
def serve_choice(
    chosen: Callable[[], Choice], settings: Settings, dialogue: Dialogue, record: Path | None = None
) -> Iterator[Service]:
    """The port, the key and the recording are checked first, as choosing can take long."""
    folder, service = keys_dir(settings), None
    leftovers = sweep(folder)

    def discard(path: Path) -> None:
        if not remove(path):
            leftovers.append(path)

    def private(stack: contextlib.ExitStack, suffix: str) -> Path:
        path = owned_path(folder, suffix)
        stack.callback(discard, path)
        return path

    try:
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(listening_on(settings.port))
            url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
            clean_reports(settings)
            if key_file := settings.api_key_file:
                key = read_key(key_file)
            else:
                host.write_private(key_file := private(stack, ".key"), key := new_key())
            recorder = stack.enter_context(recording(record, dialogue)) if record else None
            choice, address, scratch = chosen(), Address(url=url, key=new_key()), None
            try:
                host.write_private(private(stack, ".service"), address.model_dump_json())
                (path := private(stack, ".scratch")).mkdir(mode=0o700)
                scratch = path
            except OSError as error:
                dialogue.say(f"Serving goes on, but `monitor` may not find it: {error}.")
            keeper = Keeper(choice, settings, dialogue, scratch)
            dialogue.status(f"Loading {choice.model.label}")
            stack.enter_context(keeper.keeping())
            from inferenceos.serving.gateway import Gateway

            limit = settings.max_body_mib * MIB
            gateway = Gateway(
                keeper.traffic, key, address.key, keeper.command, limit, dialogue, recorder
            )
            stack.enter_context(gateway.listening(listener))
            stack.callback(keeper.stop_soon)
            assert keeper.engine
            ready = Ready(
                url=url,
                key_file=str(key_file.expanduser().absolute()),
                engine_pid=keeper.engine.pid,
                model=str(choice.model.path),
                setup=choice.setup,
                tuned=choice.tuned,
            )
            service = Service(ready, keeper, lambda: Remote(address, settings), leftovers)
            yield service
    finally:
        for path in leftovers:
            dialogue.say(f"Could not delete {path}. Please delete it.")
        if service:
            service.clean_shutdown = service.keeper.left_when_asked and not leftovers
