"""The clock that speeds and time budgets are measured by.

Timeouts for real processes use `time` directly. Tests replace this clock with a scripted one, so
that what a tune decides does not depend on how busy the machine is.
"""

import time


def now() -> float:
    return time.perf_counter()


def sleep(seconds: float) -> None:
    time.sleep(seconds)
