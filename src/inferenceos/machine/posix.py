"""What Linux and macOS share."""

import resource
import subprocess
import sys
import termios
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from inferenceos.machine.platform import Platform

assert sys.platform != "win32"

# This shell leads a process group, and kills the whole group when its input ends. Only we hold the
# other end of that pipe, so the kernel closes it even if we get SIGKILL.
_GUARDIAN = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]


class Posix(Platform):
    @contextmanager
    def contained(
        self, command: Sequence[str], environment: Mapping[str, str]
    ) -> Iterator[subprocess.Popen[bytes]]:
        guardian = subprocess.Popen(
            _GUARDIAN,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        with guardian:
            yield subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=guardian.pid,
            )

    def discard_typed_input(self) -> None:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)

    def may_raise_priority(self) -> bool:
        # The engine's "medium" priority is nice -5, and RLIMIT_NICE counts down from nice 20.
        nice_limit = getattr(resource, "RLIMIT_NICE", None)
        return nice_limit is not None and resource.getrlimit(nice_limit)[0] >= 25
