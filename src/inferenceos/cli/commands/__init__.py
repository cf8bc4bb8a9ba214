"""Importing these adds each command to the tree."""

from inferenceos.cli.commands import catalog, diagnosing, engines, serving, sharing, tuning

__all__ = ["catalog", "diagnosing", "engines", "serving", "sharing", "tuning"]
