from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def concurrently(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Run `work` on all the items concurrently, and return the results in order."""
    if len(items) == 1:
        return [work(items[0])]
    pool = ThreadPoolExecutor(len(items))
    try:
        return list(pool.map(work, items))
    finally:
        # Do not wait after Ctrl+C: the requests end when their engine stops.
        pool.shutdown(wait=False)
