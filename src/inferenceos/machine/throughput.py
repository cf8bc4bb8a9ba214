"""Measures memory bandwidth, which limits decode, and arithmetic speed, which limits prefill."""

import time
from concurrent.futures import ThreadPoolExecutor

from inferenceos.machine.host import host
from inferenceos.units import GIB

_BUFFER_BYTES = GIB  # This is larger than any CPU cache.
_PASSES = 4
_MATRIX_SIZE = 1536


def measure_bandwidth(threads: int) -> float:
    """Return the bytes read per second in the best pass. numpy releases the GIL while it scans."""
    import numpy as np

    words = min(_BUFFER_BYTES, host.available_memory_bytes() // 4) // 8 // threads
    with ThreadPoolExecutor(threads) as pool:
        parts = list(pool.map(lambda _: np.ones(words, np.uint64), range(threads)))
        seconds = []
        for _ in range(_PASSES):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return 8 * words * threads / min(seconds)


def measure_arithmetic() -> float:
    """Return the FLOPS of a large matrix product on all cores, in the best of several runs."""
    import numpy as np

    matrix, seconds = np.ones((_MATRIX_SIZE, _MATRIX_SIZE), np.float32), []
    for _ in range(2 * _PASSES):
        started = time.perf_counter()
        np.matmul(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * _MATRIX_SIZE**3 / min(seconds)
