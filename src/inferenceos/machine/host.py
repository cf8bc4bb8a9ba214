"""Picks the platform module for this operating system."""

import sys

from inferenceos.machine.platform import Platform

if sys.platform == "win32":
    from inferenceos.machine.windows import Windows as _Host
elif sys.platform == "darwin":
    from inferenceos.machine.macos import MacOS as _Host
else:
    from inferenceos.machine.linux import Linux as _Host

host: Platform = _Host()
