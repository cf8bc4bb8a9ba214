"""Keeps two commands from measuring at the same time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from inferenceos.dialogue import Dialogue
from inferenceos.machine.readings import read_idle
from inferenceos.measure.validity import NoiseCheck
from inferenceos.options import ValidityRules

# The user is told if other programs use more than this share of the CPU.
_BUSY_SHARE = 0.2


@contextlib.contextmanager
def measuring_lock(data_dir: Path, dialogue: Dialogue) -> Iterator[None]:
    """Hold the measuring lock, after waiting for any other command. The lock is reentrant."""
    data_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(data_dir / "measuring.lock", is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        dialogue.say("Another InferenceOS command is measuring. Waiting for it to finish.")
        with dialogue.waiting():
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def begin_measuring(rules: ValidityRules, dialogue: Dialogue) -> NoiseCheck:
    """Sample the idle machine, and return a check that compares later trials with it."""
    idle = read_idle()
    if (idle.foreign_load or 0) > _BUSY_SHARE:
        dialogue.say(f"Other programs are using {idle.foreign_load:.0%} of the CPU.")
    dialogue.say("Measuring. Please leave the machine alone until this is done.")
    return NoiseCheck(rules, idle)
