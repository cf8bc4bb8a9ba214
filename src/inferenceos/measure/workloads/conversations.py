"""Finds the conversations in a recording, and cuts it into excerpts that are replayed in order.

A whole day's recording would take too long to replay, and would leave no unused requests for
confirmation. An excerpt is a run of consecutive requests, with any sub-agent's or title requests
where they really came.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from statistics import median_high
from typing import NamedTuple

from inferenceos.engines import Message
from inferenceos.measure.fingerprint import SYSTEM_ROLES
from inferenceos.measure.workloads.shapes import Request, saved_answer_tokens
from inferenceos.measure.workloads.workload import FollowUp, Task, conversations_in

_EXCERPT_REQUESTS, _KEPT_EXCERPTS = 6, 32
_REMEMBERED_PREFIXES = 1 << 11
_MIN_FOLLOW_UP_SHARE = 0.25


@dataclass(slots=True)
class _Prefix:
    """A list of messages with which some request began."""

    last_sent_by: int
    """The number of the latest such request."""
    was_whole_request: bool = False
    was_continued: bool = False
    answer_tokens: int | None = None
    """The length of the answer that followed it, if a later request repeated that."""


class _Entry(NamedTuple):
    number: int
    rank: int
    request: Request
    whole: _Prefix
    known_messages: int
    """How many of its first messages an earlier request had sent."""
    known_from: int
    """The number of the latest request that had sent them."""


class Recording:
    """Reads one class's requests in the file's order, and keeps a fair sample of excerpts."""

    def __init__(self, at_least: int) -> None:
        """A short recording is cut into smaller excerpts, to give `at_least` this many."""
        self._at_least = at_least
        self._prefixes: dict[int, _Prefix] = {}
        self._requests = self._follow_ups = 0
        self._open: list[_Entry] = []
        self._kept: list[tuple[int, int, list[_Entry]]] = []

    @property
    def holds_conversations(self) -> bool:
        return self._follow_ups >= max(2, _MIN_FOLLOW_UP_SHARE * self._requests)

    def add(self, request: Request, rank: int) -> None:
        """The excerpts whose first requests have the lowest `rank` are kept."""
        messages, number = request.messages, self._requests
        tools = hash(str(request.options.get("tools")))
        _, *keys = accumulate(messages, lambda key, each: hash((key, str(each))), initial=tools)
        known = [self._prefixes[key] for key in takewhile(self._prefixes.__contains__, keys)]
        if len(known) == len(messages) and known[-1].was_whole_request:
            return  # A client's retry.
        known_from = known[-1].last_sent_by if known else number
        if known and known[-1].was_whole_request:
            answer = takewhile(lambda each: each["role"] == "assistant", messages[len(known) :])
            known[-1].answer_tokens = saved_answer_tokens(list(answer))
        if any(each["role"] not in SYSTEM_ROLES for each in messages[: len(known)]):
            # A conversation goes on from a new point each time, and few-shot prompts from one.
            self._follow_ups += not known[-1].was_continued
            known[-1].was_continued = True
        self._requests += 1
        whole = [self._remember(key, number) for key in keys][-1]
        whole.was_whole_request = True
        self._open.append(_Entry(number, rank, request, whole, len(known), known_from))
        if len(self._open) == _EXCERPT_REQUESTS:
            has_room = len(self._kept) < max(_KEPT_EXCERPTS, self._at_least)
            keep = heapq.heappush if has_room else heapq.heappushpop
            keep(self._kept, (-self._open[0].rank, number, self._open))
            self._open = []

    def _remember(self, key: int, number: int) -> _Prefix:
        prefix = self._prefixes[key] = self._prefixes.pop(key, _Prefix(number))
        prefix.last_sent_by = number
        if len(self._prefixes) > 2 * _REMEMBERED_PREFIXES:
            self._prefixes = dict(list(self._prefixes.items())[-_REMEMBERED_PREFIXES:])
        return prefix

    def tasks(self) -> list[Task]:
        """Return the excerpts in a random order."""
        excerpts = [entries for *_, entries in self._kept] + [self._open]
        if len(self._kept) < self._at_least:
            length = max(1, min(_EXCERPT_REQUESTS, self._requests // self._at_least))
            runs: dict[int, list[_Entry]] = {}
            for entry in sorted(entry for each in excerpts for entry in each):
                runs.setdefault(entry.number // length, []).append(entry)
            excerpts = list(runs.values())
        ranked = sorted(filter(None, excerpts), key=lambda each: each[0].rank)
        tasks = [_task(each, number) for number, each in enumerate(ranked, 1)]
        # Most of the search sees only the first, so that must be a usual one.
        usual = median_high(map(conversations_in, tasks))
        first = next(task for task in tasks if conversations_in(task) == usual)
        return [first, *(task for task in tasks if task is not first)]


def _task(excerpt: Sequence[_Entry], number: int) -> Task:
    turns = []
    for entry in excerpt:
        request = entry.request._replace(messages=_marked(entry.request.messages, number))
        tokens = entry.whole.answer_tokens
        chat = (request.answered_in(tokens) if tokens else request).chat()
        known = _without_last_answer(request.messages[: entry.known_messages])
        if known and entry.known_from < excerpt[0].number:
            chat = FollowUp(**dict(chat), known_messages=len(known), known_from=entry.known_from)
        turns.append(chat)
    return tuple(turns)


def _marked(messages: list[Message], number: int) -> list[Message]:
    """Number the first user message, so that excerpts share nothing after the system prompt.

    They run in a random order, and one from later in a conversation would cache an earlier one.
    """
    marked, mark = list(messages), f"[{number}] "
    for index, message in enumerate(messages):
        if message["role"] == "user":
            content = message["content"]
            start = mark if isinstance(content, str) else [{"type": "text", "text": mark}]
            marked[index] = {**message, "content": start + content}
            break
    return marked


def _without_last_answer(messages: list[Message]) -> list[Message]:
    """An engine would continue a final assistant message, and some refuse one."""
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages
