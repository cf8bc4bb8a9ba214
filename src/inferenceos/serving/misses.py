"""Notices follow-ups that the engine prefills again, and says why. It keeps hashes, and no text."""

import json
import threading
from collections import Counter, deque
from enum import Enum
from typing import NamedTuple

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Chat, Server, Timing
from inferenceos.measure.fingerprint import SYSTEM_ROLES, Fingerprint, system_digest_without_numbers
from inferenceos.serving.client_request import ClientRequest
from inferenceos.units import duration_text

_KEPT_CONVERSATIONS = 64
_MIN_LOST_TOKENS = 256
_REPEAT_FACTOR = 10  # A cause is named again when its cost has grown this many times.


class Cause(Enum):
    """Each value gives where two prompts part ways, and then the fix."""

    TOOL_ORDER = ("the client lists its tools in another order", "Add --repair tool-order.")
    TOOLS = (
        "the client's tools or template options change",
        "Have it send the same ones each turn.",
    )
    CLOCK = (
        "a number in the system prompt changes, such as the time",
        "Have the client leave it out, or put it in the last message.",
    )
    SYSTEM = ("the system prompt changes", "Have the client put what changes in the last message.")
    HISTORY = (
        "the client rewrites or drops earlier messages",
        "Have it shorten the history rarely, and by a lot each time.",
    )
    LATE_SYSTEM = (
        "a system message comes in mid-conversation, and may be moved to the top",
        "Add --repair late-system.",
    )
    FORGOTTEN = (
        "the engine had dropped the conversation",
        "With --prompt-cache, it is brought back from disk.",
    )
    TEMPLATE = (
        "the chat template rewrites earlier turns, or the model's KV cache cannot be rewound",
        "Try a template that keeps earlier reasoning, or tune on a recording.",
    )


class _Seen(NamedTuple):
    fingerprint: Fingerprint
    system_without_numbers: int
    tool_set: int
    messages: frozenset[int]
    """The hashes of the pieces after the system prompt, by which a conversation is recognised."""
    first_question: int | None
    answers: frozenset[int]
    system_messages: int
    prompt_tokens: int
    engine: int

    def is_follow_up_of(self, before: "_Seen") -> bool:
        """A follow-up repeats most messages, adds an answer, and keeps part of the beginning."""
        return (
            2 * len(before.messages & self.messages) > len(before.messages)
            and bool(self.answers - before.answers)
            and (
                self.system_without_numbers == before.system_without_numbers
                or self.first_question == before.first_question
            )
        )


class MissWatch:
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue, self._lock = dialogue, threading.Lock()
        self._seen: deque[_Seen] = deque(maxlen=_KEPT_CONVERSATIONS)
        self._prefill_token_seconds: float | None = None
        self._lost_tokens, self._reported_tokens = Counter[Cause](), Counter[Cause]()

    def add(self, request: ClientRequest, timing: Timing, server: Server) -> None:
        if not (chat := request.chat) or timing.depth < _MIN_LOST_TOKENS:
            return
        now = _seen(chat, timing.depth, id(server))
        with self._lock:
            prefilled = timing.depth - (timing.cached or 0)
            if timing.prefill_seconds and prefilled >= _MIN_LOST_TOKENS:
                self._prefill_token_seconds = timing.prefill_seconds / prefilled
            if before := next(filter(now.is_follow_up_of, reversed(self._seen)), None):
                self._compare(before, now, timing, follows_directly=before is self._seen[-1])
                self._seen.remove(before)
            self._seen.append(now)

    def _compare(self, before: _Seen, now: _Seen, timing: Timing, follows_directly: bool) -> None:
        cached = timing.cached
        if cached is None:  # At least the part after the first difference was prefilled.
            cached = round(before.fingerprint.share_kept_by(now.fingerprint) * before.prompt_tokens)
        if (lost := min(before.prompt_tokens, now.prompt_tokens) - cached) < _MIN_LOST_TOKENS:
            return
        cause, place = _cause(before, now, follows_directly)
        self._lost_tokens[cause] += lost
        if (total := self._lost_tokens[cause]) >= _REPEAT_FACTOR * self._reported_tokens[cause]:
            self._reported_tokens[cause] = total
            seconds = total * (self._prefill_token_seconds or 0)
            cost = f", which took about {duration_text(max(seconds, 1))}" if seconds else ""
            why, fix = cause.value
            self._dialogue.say(
                f"Follow-ups have had {total:,} tokens prefilled again{cost}, because "
                f"{why}{place}. {fix}"
            )


def _seen(chat: Chat, prompt_tokens: int, engine: int) -> _Seen:
    fingerprint, tools = Fingerprint.of(chat), chat.options.get("tools")
    pieces = [each for each in fingerprint.pieces if each.part == "conversation"]
    answers = (each for each in pieces if chat.messages[each.message].get("role") == "assistant")
    return _Seen(
        fingerprint=fingerprint,
        system_without_numbers=system_digest_without_numbers(chat),
        tool_set=hash(frozenset(map(json.dumps, tools if isinstance(tools, list) else ()))),
        messages=frozenset(each.digest for each in pieces),
        first_question=pieces[0].digest if pieces else None,
        answers=frozenset(hash((each.message, each.digest)) for each in answers),
        system_messages=sum(message.get("role") in SYSTEM_ROLES for message in chat.messages),
        prompt_tokens=prompt_tokens,
        engine=engine,
    )


def _cause(before: _Seen, now: _Seen, follows_directly: bool) -> tuple[Cause, str]:
    """Return the cause, and a phrase for its place in the prompt if it has one."""
    if now.fingerprint.extends(before.fingerprint):
        if now.system_messages > before.system_messages:
            return Cause.LATE_SYSTEM, ""
        is_same_slot = follows_directly and now.engine == before.engine
        return (Cause.TEMPLATE if is_same_slot else Cause.FORGOTTEN), ""
    shared = before.fingerprint.shared_with(now.fingerprint).pieces
    differing = [each.fingerprint.pieces[len(shared) :][:1] for each in (before, now)]
    parts, piece = {p.part for pieces in differing for p in pieces}, differing[0][0]
    if "tools" in parts:
        is_reordered = before.tool_set == now.tool_set != hash(frozenset())
        return (Cause.TOOL_ORDER if is_reordered else Cause.TOOLS), ""
    if "system" not in parts:
        return Cause.HISTORY, f" (from message {piece.message + 1})"
    start = sum(each.characters for each in shared if each.part == "system")
    is_clock = before.system_without_numbers == now.system_without_numbers
    cause = Cause.CLOCK if is_clock else Cause.SYSTEM
    return cause, f" (between characters {start:,} and {start + piece.characters:,})"
