"""Runs child processes that cannot outlive this one, and keeps their latest output."""

import contextlib
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil

from inferenceos.errors import BadInput, EngineFailure
from inferenceos.machine import host

LOOPBACK = "127.0.0.1"
_KEPT_LINES = 20_000  # A load log is under a thousand.
_KEPT_LATER_LINES = 200  # A backtrace can follow the line that gives the cause.
_LINE_BYTES = 4096
_GRACE_SECONDS = 10
_LOG_LAG_SECONDS = 0.5


class Child:
    def __init__(self, popen: subprocess.Popen[bytes], on_line: Callable[[str], None]) -> None:
        self._popen = popen
        self._on_line = on_line
        self._started = time.perf_counter()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.later_lines: deque[str] | None = None
        """The output since the load ended. It can quote prompts, so it is never stored or shown."""
        # psutil holds the creation time too, so a reused PID is never mistaken for this child.
        self.process = psutil.Process(popen.pid)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._popen.stdout
        with self._popen.stdout as stream:
            while raw := stream.readline(_LINE_BYTES):
                line = raw.decode(errors="replace").rstrip()
                (self._lines if self.later_lines is None else self.later_lines).append(line)
                self._on_line(line)

    def end_load_log(self) -> None:
        """Send all further output to `later_lines`, and keep it out of `output`."""
        self.later_lines = deque(maxlen=_KEPT_LATER_LINES)

    @property
    def output(self) -> str:
        return "\n".join(self._lines.copy())

    @property
    def age_seconds(self) -> float:
        return time.perf_counter() - self._started

    def wait_for(self, words: str, seconds: float = _LOG_LAG_SECONDS) -> None:
        """Wait briefly for these words in the output, since the log lags behind HTTP answers."""
        deadline = time.monotonic() + seconds
        while words not in self.output and time.monotonic() < deadline:
            time.sleep(0.01)

    def wait(self, seconds: float | None) -> int | None:
        """Return the exit status, or None if the process is still running after `seconds`."""
        try:
            status = self._popen.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self._reader.join(1)
        return status

    def stop(self) -> bool:
        """Ask the process to exit, and return whether it did so cleanly.

        Status 1 counts as clean, because Windows can only terminate a process, with that status.
        """
        if self._popen.poll() is not None:
            return False
        self._popen.terminate()
        return self.wait(_GRACE_SECONDS) in (0, 1, -signal.SIGTERM)

    def kill(self) -> None:
        self._popen.kill()
        self.wait(_GRACE_SECONDS)


@contextlib.contextmanager
def supervised(
    command: Sequence[str],
    environment: Mapping[str, str],
    on_line: Callable[[str], None] = lambda _line: None,
) -> Iterator[Child]:
    with contextlib.ExitStack() as stack:
        try:
            popen = stack.enter_context(host.contained(command, environment))
        except OSError as error:
            raise EngineFailure(f"Cannot run {command[0]}: {error.strerror}.") from error
        child = Child(popen, on_line)
        stack.callback(child.kill)
        yield child


def output_of(command: Sequence[str], environment: Mapping[str, str], seconds: float = 60) -> str:
    with supervised(command, environment) as child:
        if child.wait(seconds) is None:
            raise EngineFailure(f"{' '.join(command[:2])} did not finish in {seconds:.0f} s.")
        return child.output


def listening_on(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port), backlog=1024)
    except OSError as error:
        raise BadInput(f"Port {port} is in use or not allowed. Pick one with --port.") from error


def free_port() -> int:
    with listening_on(0) as listener:
        return int(listener.getsockname()[1])
