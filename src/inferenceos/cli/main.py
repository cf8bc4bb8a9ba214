"""The entry point. It handles signals, and turns errors into a message and an exit status."""

import io
import json
import signal
import sys
from typing import NoReturn

from cyclopts import CycloptsError

from inferenceos.cli import commands  # noqa: F401 - they add themselves to the app
from inferenceos.cli.app import app
from inferenceos.cli.invocation import Invocation, current
from inferenceos.errors import BadInput, InferenceOSError

_INTERRUPTED = 130


def main() -> NoReturn:
    arguments, flags = sys.argv[1:], []
    if "--" in arguments:
        split = arguments.index("--")
        arguments, flags = arguments[:split], arguments[split + 1 :]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A legacy code page lacks most characters.
            stream.reconfigure(errors="backslashreplace")
    invocation = Invocation(flags, as_json="--json" in arguments)
    current.set(invocation)
    # SIGTERM must clean up as Ctrl+C does. SIGINT is set too, as a background job inherits it
    # ignored.
    for stop in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGINT)):
        signal.signal(stop, signal.default_int_handler)
    hang_up = getattr(signal, "SIGHUP", None)
    if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN:  # nohup ignores SIGHUP.
        signal.signal(hang_up, signal.default_int_handler)
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _fail(invocation, f"{error} See --help.", BadInput.exit_status)
    except InferenceOSError as error:
        _fail(invocation, str(error), error.exit_status)
    except OSError as error:
        _fail(invocation, f"{error.strerror or error}: {error.filename or 'stopped'}.", 1)
    except KeyboardInterrupt:
        changes = " ".join(invocation.terminal.changes) or "Nothing was changed."
        _fail(invocation, f"Interrupted. {changes} Finished trials are kept.", _INTERRUPTED)
    except Exception as error:
        _print_failure(invocation, f"InferenceOS has a bug: {type(error).__name__}.", 1)
        raise
    invocation.close()
    sys.exit(invocation.exit_status)


def _fail(invocation: Invocation, message: str, status: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl+C must not cut the message.
    invocation.terminal.say(message)
    _print_failure(invocation, message, status)
    sys.exit(status)


def _print_failure(invocation: Invocation, message: str, status: int) -> None:
    invocation.close()
    if invocation.as_json and not invocation.printed:
        print(json.dumps({"error": message, "exit_status": status}))
