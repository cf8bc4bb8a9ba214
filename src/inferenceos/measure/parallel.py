from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def at_once(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) == 1:
        return [work(items[0])]
    pool = ThreadPoolExecutor(len(items))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False)  # After Ctrl+C, the requests end when their engine does.
