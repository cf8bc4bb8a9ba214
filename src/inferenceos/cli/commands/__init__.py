"""Importing these adds each command to the tree."""

from inferenceos.cli.commands import diagnosing, engines, serving, tuning

__all__ = ["diagnosing", "engines", "serving", "tuning"]
