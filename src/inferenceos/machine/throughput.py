"""How fast this machine reads memory and multiplies, which cap generation and prompt reading."""

import time
from concurrent.futures import ThreadPoolExecutor

from inferenceos.machine.host import host
from inferenceos.units import GIB

_BUFFER_BYTES = GIB  # Past the largest caches.
_PASSES = 4
_MATRIX = 1536


def measure_bandwidth(threads: int) -> float:
    """Bytes a second, the best of a few passes. numpy releases the GIL while it scans."""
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
    """Operations a second in a large matrix product, on every core: the best of a few."""
    import numpy as np

    matrix, seconds = np.ones((_MATRIX, _MATRIX), np.float32), []
    for _ in range(2 * _PASSES):
        started = time.perf_counter()
        np.matmul(matrix, matrix)
        seconds.append(time.perf_counter() - started)
    return 2 * _MATRIX**3 / min(seconds)
