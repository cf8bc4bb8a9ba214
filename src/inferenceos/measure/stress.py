"""The worst that clients can ask of a setup's GPU memory."""

from collections.abc import Sequence

from inferenceos.engines import Server
from inferenceos.machine.gpu_readings import read_gpus
from inferenceos.measure.parallel import at_once
from inferenceos.measure.workloads.documents import document
from inferenceos.record import Record
from inferenceos.units import MIB

_ANSWER_TOKENS = 4
_OURS_BYTES = 32 * MIB  # A GPU that lost less than this while we loaded is not one that we use.


class Stress(Record):
    tokens: int
    slots: int
    free_bytes: int
    """On the fullest device, afterwards."""
    needed_bytes: int
    """On all devices."""
    measured: bool
    """From the driver; otherwise worked out from the engine's buffers."""


def free_on_gpus() -> list[int | None]:
    return [reading.free_bytes for reading in read_gpus()]


def stress(server: Server, driver_free: Sequence[int | None]) -> Stress:
    """Fills the context in every slot at once. `driver_free` is from before the load."""
    loaded = server.loaded
    engine_free = [device.free_bytes for device in loaded.devices]
    context, slots = loaded.context or 0, loaded.slots or 1
    # Slots that share one cache fill it between them; then one fills it alone.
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
        at_once(lambda prompt: server.generate(prompt, _ANSWER_TOKENS), prompts)
    pairs = zip(driver_free, free_on_gpus(), strict=False)
    left = [
        now for was, now in pairs if was is not None and now is not None and was - now > _OURS_BYTES
    ]
    if left and len(left) == len(engine_free):
        free, needed = min(left), sum(engine_free) - sum(left)
    else:
        free, needed = (
            (sum(engine_free) - loaded.device_bytes) // max(len(engine_free), 1),
            loaded.device_bytes,
        )
        free = min([free, *left])
    return Stress(
        tokens=context, slots=slots, free_bytes=free, needed_bytes=needed, measured=bool(left)
    )
