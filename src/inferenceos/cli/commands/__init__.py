"""Importing these modules registers their commands."""

from inferenceos.cli.commands import cache, catalog, diagnosing, engines, serving, sharing, tuning

__all__ = ["cache", "catalog", "diagnosing", "engines", "serving", "sharing", "tuning"]
