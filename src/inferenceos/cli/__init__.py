"""Parse, call, render. The only code that prints or asks."""

from inferenceos.cli.main import main

__all__ = ["main"]
