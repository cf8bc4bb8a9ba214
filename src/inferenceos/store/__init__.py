"""What is kept between runs."""

from inferenceos.store.reports import write_report
from inferenceos.store.store import Run, Saved, Step, Store, Subject, open_store

__all__ = ["Run", "Saved", "Step", "Store", "Subject", "open_store", "write_report"]
