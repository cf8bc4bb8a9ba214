"""Importing these modules registers their commands."""

from inferenceos.cli.commands import catalog, diagnosing, engines, serving, sharing, tuning

__all__ = ["catalog", "diagnosing", "engines", "serving", "sharing", "tuning"]
