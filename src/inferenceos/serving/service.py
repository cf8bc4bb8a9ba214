"""Serves a setup on the loopback address for the duration of a `with` block."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from inferenceos.dialogue import Dialogue
from inferenceos.engines.process import LOOPBACK, listening_on
from inferenceos.errors import EngineFailure
from inferenceos.machine import host
from inferenceos.machine.owned import owned_path, remove, sweep
from inferenceos.options import ServiceOptions
from inferenceos.record import Record
from inferenceos.resolve.serving import ServedSetup
from inferenceos.serving.control import Address, Remote, keys_dir
from inferenceos.serving.recorder import recording
from inferenceos.serving.supervisor import Supervisor
from inferenceos.setup import Setup
from inferenceos.store.keys import new_key, read_key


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
    supervisor: Supervisor
    remote: Callable[[], Remote]
    leftovers: list[Path] = field(default_factory=list)
    """Private files that could not be deleted."""
    clean_shutdown: bool | None = None
    """Whether the shutdown was clean, or None while the service is running."""

    def wait(self) -> None:
        """Block until the engine cannot be recovered, and then raise EngineFailure."""
        # On Windows, Ctrl+C does not interrupt a wait, so each wait is short.
        while not self.supervisor.failed.wait(0.5):
            pass
        raise EngineFailure(self.supervisor.traffic.refusal)


@contextlib.contextmanager
def running_service(
    choose: Callable[[], ServedSetup],
    options: ServiceOptions,
    dialogue: Dialogue,
    record: Path | None = None,
) -> Iterator[Service]:
    """Run a service. Check the port, key and recording file first, as `choose` can be slow."""
    folder, service = keys_dir(options.data_dir), None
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
            listener = stack.enter_context(listening_on(options.port))
            url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
            if key_file := options.api_key_file:
                key = read_key(key_file)
            else:
                host.write_private(key_file := private(stack, ".key"), key := new_key())
            recorder = stack.enter_context(recording(record, dialogue)) if record else None
            served, address, scratch = choose(), Address(url=url, key=new_key()), None
            try:
                host.write_private(private(stack, ".service"), address.model_dump_json())
                (path := private(stack, ".scratch")).mkdir(mode=0o700)
                scratch = path
            except OSError as error:
                dialogue.say(f"Serving continues, but `monitor` may not find it: {error}.")
            supervisor = Supervisor(served, options, dialogue, scratch)
            dialogue.status(f"Loading {served.model.label}")
            stack.enter_context(supervisor.running())
            from inferenceos.serving.gateway.proxy import Gateway

            gateway = Gateway(
                supervisor.traffic,
                key,
                address.key,
                supervisor.command,
                options.max_body_bytes,
                dialogue,
                recorder,
                options.repairs,
            )
            stack.enter_context(gateway.listening(listener))
            stack.callback(supervisor.stop_soon)
            assert supervisor.engine
            ready = Ready(
                url=url,
                key_file=str(key_file.expanduser().absolute()),
                engine_pid=supervisor.engine.pid,
                model=str(served.model.path),
                setup=served.setup,
                tuned=served.tuned,
            )
            service = Service(
                ready, supervisor, lambda: Remote(address, options.timeouts), leftovers
            )
            yield service
    finally:
        for path in leftovers:
            dialogue.say(f"Could not delete {path}. Please delete it.")
        if service:
            service.clean_shutdown = service.supervisor.stopped_gracefully and not leftovers
