"""The command line. It is the only code that prints or asks questions."""

from inferenceos.cli.main import main

__all__ = ["main"]
