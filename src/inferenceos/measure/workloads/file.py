"""Builds a workload from a sample of the user's own requests."""

import bisect
import hashlib
import json
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median_high

from inferenceos.digests import text_digest
from inferenceos.engines import Chat
from inferenceos.errors import BadInput
from inferenceos.measure.fingerprint import SYSTEM_ROLES
from inferenceos.measure.workloads.builtin import BUILT_IN
from inferenceos.measure.workloads.conversations import Recording
from inferenceos.measure.workloads.records import read_records
from inferenceos.measure.workloads.shapes import RECORDED, Request, is_request, request_of
from inferenceos.measure.workloads.workload import (
    TEMPLATE_OPTIONS,
    Purpose,
    RequestClass,
    Size,
    Task,
    Workload,
    conversations_in,
    primer_for,
)
from inferenceos.units import MIB, size_text

__all__ = ["MAX_FILE_BYTES", "RECORDED", "is_request", "load_workload", "workload_name"]

MAX_FILE_BYTES = 128 * MIB
MAX_CLASSES = 8
_KEPT_REQUESTS = 256  # This many are kept for each class. No tune sends more.
_SEARCH_GETS_ONE_IN = 3
_COUNTED_EXACTLY = 1 << 15
_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True)


class _Sample:
    """The requests of one class whose prompts have the lowest hashes.

    That is a fair sample in a random order, whatever the order of the file. So the search and
    confirmation get similar prompts even from a file that is sorted by length or date.
    """

    def __init__(self, first_place: str, concurrency: int) -> None:
        self.first_place = first_place
        self._recording = Recording(at_least=_SEARCH_GETS_ONE_IN * concurrency)
        self._kept: list[tuple[int, Request]] = []
        self._counted: set[int] = set()
        self._counts_one_in = 1

    def add(self, request: Request) -> None:
        text = _ENCODER.encode(request.messages).encode(errors="replace")
        rank = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())
        self._count(rank)
        self._recording.add(request, rank)
        if len(self._kept) == _KEPT_REQUESTS and rank > self._kept[-1][0]:
            return
        at = bisect.bisect_left(self._kept, rank, key=lambda each: each[0])
        if at == len(self._kept) or self._kept[at][0] != rank:
            self._kept.insert(at, (rank, request))
            del self._kept[_KEPT_REQUESTS:]

    def _count(self, rank: int) -> None:
        if rank % self._counts_one_in == 0:
            self._counted.add(rank)
        # Millions of hashes would take too much memory, so a large class's size is estimated from a
        # fraction of them.
        if len(self._counted) > _COUNTED_EXACTLY:
            self._counts_one_in *= 2
            self._counted = {each for each in self._counted if each % self._counts_one_in == 0}

    @property
    def distinct_prompts(self) -> int:
        return len(self._counted) * self._counts_one_in

    @property
    def holds_conversations(self) -> bool:
        return self._recording.holds_conversations

    def tasks(self) -> list[Task]:
        if self.holds_conversations:
            return self._recording.tasks()
        return [(request.chat(),) for _, request in self._kept]


def workload_name(reference: str) -> str:
    """Return the name that setups are saved under: a built-in name, or a file's absolute path."""
    if reference.lower() in BUILT_IN:
        return reference.lower()
    return str(Path(reference).expanduser().resolve())


def load_workload(reference: str, concurrency: int = 1) -> Workload:
    name = workload_name(reference)
    if name in BUILT_IN:
        return BUILT_IN[name]
    _check_file(path := Path(name))
    samples = _sample_classes(path, concurrency)
    _check_classes(path, samples)
    tasks = {key: samples[key].tasks() for key in sorted(samples)}
    classes = [_request_class(key, samples[key], tasks[key]) for key in tasks]
    turns = [turn for each in tasks.values() for task in each for turn in task]
    openings = [str(turn.messages[0])[:1000] for turn in turns]
    excerpts = [task for key in tasks if samples[key].holds_conversations for task in tasks[key]]
    return Workload(
        name,
        tuple(classes),
        identity=text_digest(tasks),
        reuses_prompts=len(set(openings)) < len(openings),
        conversations=median_high([conversations_in(task) for task in excerpts] or [0]),
        time_multiplier=4,
    )


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise BadInput(
            f"--workload is {', '.join(BUILT_IN)} or a file, and there is no file {path}."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(
            f"{path} is over {size_text(MAX_FILE_BYTES)}. A few hundred requests will do."
        )


def _sample_classes(path: Path, concurrency: int) -> dict[str, _Sample]:
    samples: dict[str, _Sample] = {}
    for place, record in read_records(path):
        try:
            if not (request := request_of(record)):
                continue
            if request.class_name not in samples:
                samples[request.class_name] = _Sample(place, concurrency)
            if len(samples) > MAX_CLASSES:
                raise BadInput(f"It adds one class too many. The limit is {MAX_CLASSES} classes.")
            samples[request.class_name].add(request)
        except BadInput as error:
            raise BadInput(f"{path}, {place}: {error}") from None
        except RecursionError:
            raise BadInput(f"{path}, {place}: It is nested too deeply.") from None
    return samples


def _check_classes(path: Path, samples: dict[str, _Sample]) -> None:
    if not samples:
        raise BadInput(f"{path} holds no requests. Give it one prompt or JSON request a line.")
    for sample in samples.values():
        if sample.distinct_prompts < 2:
            where = f" in the class of {sample.first_place}" if len(samples) > 1 else ""
            raise BadInput(
                f"{path} has only one distinct prompt{where}. It needs two or more, "
                "so that the result is confirmed on prompts that the search did not use."
            )


def _request_class(name: str, sample: _Sample, tasks: list[Task]) -> RequestClass:
    split = max(1, len(tasks) // _SEARCH_GETS_ONE_IN)
    pools: dict[Purpose, list[Task]] = {"search": tasks[:split], "confirm": tasks[split:]}
    counts = {purpose: len(pool) for purpose, pool in pools.items()}
    # An excerpt of a conversation has primers of its own.
    primer = None if sample.holds_conversations else _primer([task[0] for task in tasks])
    return RequestClass(name, sample.distinct_prompts, partial(_task, pools), counts, primer=primer)


def _primer(chats: list[Chat]) -> Chat | None:
    """Return a request with the system prompt and tools that over half of the requests share."""
    openings = [
        json.dumps([chat.messages[0], {name: chat.options.get(name) for name in TEMPLATE_OPTIONS}])
        for chat in chats
    ]
    ((commonest, count),) = Counter(openings).most_common(1)
    first, options = json.loads(commonest)
    is_shared = 2 * count > len(chats) and first["role"] in SYSTEM_ROLES
    return primer_for([first], options) if is_shared else None


def _task(pools: dict[Purpose, list[Task]], purpose: Purpose, index: int, size: Size) -> Task:
    """Return one of the user's tasks. Its prompts are never shortened.

    An excerpt loses whole turns first, to keep its balance of prefill and decode.
    """
    task = pools[purpose][index % len(pools[purpose])]
    turns = math.ceil(len(task) * size.scale)
    rest = replace(size, scale=len(task) * size.scale / turns)
    return tuple(
        turn.model_copy(update={"max_tokens": rest.tokens(turn.max_tokens)})
        for turn in task[:turns]
    )
