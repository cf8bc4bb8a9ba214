"""The state that is kept between runs: the SQLite store, reports, keys and deployments."""

from inferenceos.store.migrations import parsed
from inferenceos.store.reports import write_report
from inferenceos.store.step import Step, StepOutcome
from inferenceos.store.store import ContextSource, Run, Saved, Store, Subject, open_store

__all__ = [
    "ContextSource",
    "Run",
    "Saved",
    "Step",
    "StepOutcome",
    "Store",
    "Subject",
    "open_store",
    "parsed",
    "write_report",
]
