"""Measures a setup's GPU memory under the heaviest load that clients can cause."""

from collections.abc import Sequence

from inferenceos.engines import Server
from inferenceos.machine.gpu_readings import read_gpus
from inferenceos.measure.parallel import concurrently
from inferenceos.measure.workloads.documents import document
from inferenceos.record import Record
from inferenceos.units import MIB

_ANSWER_TOKENS = 4
# The engine is taken to use a GPU only if its free memory fell by more than this.
_MIN_USED_BYTES = 32 * MIB


class Stress(Record):
    tokens: int
    slots: int
    free_bytes: int
    """The free memory on the fullest device, after the context was filled.

    If the driver did not report on every device, it is the mean that the engine's buffers leave
    free, or the driver's lowest reading if that is lower.
    """
    needed_bytes: int
    """The memory used on all devices together."""
    measured: bool
    """Whether the figures came from the driver. If not, they come from the engine's buffers."""


def free_on_gpus() -> list[int | None]:
    return [reading.free_bytes for reading in read_gpus()]


def stress(server: Server, driver_free: Sequence[int | None]) -> Stress:
    """Fill the context in all slots at once. `driver_free` is each GPU's free bytes before load."""
    loaded = server.loaded
    engine_free = [device.free_bytes for device in loaded.devices]
    context, slots = loaded.context or 0, loaded.slots or 1
    # If the slots share one KV cache, first they fill it together, and then one fills it alone.
    rounds = (
        [[context // slots] * slots, [context]]
        if loaded.unified_cache and slots > 1
        else [[context] * slots]
    )
    for turn, lengths in enumerate(rounds):
        prompts = [
            server.tokenize(document(f"stress {turn} {slot}", 8 * length))[
                : length - 2 * _ANSWER_TOKENS
            ]
            for slot, length in enumerate(lengths)
        ]
        concurrently(lambda prompt: server.generate(prompt, _ANSWER_TOKENS), prompts)
    pairs = zip(driver_free, free_on_gpus(), strict=False)
    free_after = [
        after
        for before, after in pairs
        if before is not None and after is not None and before - after > _MIN_USED_BYTES
    ]
    driver_reports_all = bool(free_after) and len(free_after) == len(engine_free)
    if driver_reports_all:
        free, needed = min(free_after), sum(engine_free) - sum(free_after)
    else:
        free, needed = (
            (sum(engine_free) - loaded.device_bytes) // max(len(engine_free), 1),
            loaded.device_bytes,
        )
        free = min([free, *free_after])
    return Stress(
        tokens=context,
        slots=slots,
        free_bytes=free,
        needed_bytes=needed,
        measured=driver_reports_all,
    )
