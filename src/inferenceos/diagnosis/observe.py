"""Sends and times a few real requests, within a time limit however slow the model is."""

import contextlib
import itertools
import operator
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from inferenceos import clock
from inferenceos.diagnosis.evidence import Reuse, Speeds, speeds_of
from inferenceos.engines import Chat, Endpoint, Reply
from inferenceos.errors import BadInput, Refused, TooSlow
from inferenceos.measure.workloads.builtin import BUILT_IN
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import Pace, Purpose, RequestClass, Workload, ask

LIMIT_SECONDS = 25
LONG_PROMPTS_SECONDS = 300
_FIRST_SECONDS, _FIRST_TOKENS = 12, 4
_ANSWER_SECONDS, _READING_SECONDS, _USERS_PROMPT_SECONDS = 1.5, 2.0, 5
_ANSWERS, _LEAST_TOKENS, _MOST_TOKENS, _USUAL_ANSWER = 3, 6, 128, 128
_SHORTEST_DOCUMENT, _LONGEST_DOCUMENT = 128, 2048
_CHARACTERS_PER_TOKEN = 4
_PHRASE_WORDS, _PAIRS = 8, 16
_PREFILL_RATIO = 4  # On a CPU, prefill is about this many times as fast as decode.


@dataclass
class Observer:
    endpoint: Endpoint
    sent: list[tuple[Chat, Reply]] = field(default_factory=list)
    """The timed requests, which a control run repeats in the same order."""
    replies: list[Reply] = field(default_factory=list)
    reuse: list[Reuse] = field(default_factory=list)
    bound: float | None = None
    """An upper bound on the decode speed, from the last request that timed out."""
    short_speeds: Speeds | None = None
    """The speeds on built-in short prompts, set once the workload's long ones are timed."""
    _deadline: float = field(default_factory=lambda: clock.now() + LIMIT_SECONDS)

    @property
    def speeds(self) -> Speeds:
        timed = [reply for _, reply in self.sent]
        speeds = speeds_of(timed if timed or self.short_speeds else self.replies)
        return speeds if speeds.generating else speeds.model_copy(update={"generating": self.bound})

    @property
    def timed_out(self) -> bool:
        timed = [reply for _, reply in self.sent] if self.short_speeds else self.replies
        return not any(reply.token_seconds for reply in timed)

    @property
    def depth(self) -> int | None:
        lengths = [reply.prompt_tokens for _, reply in self.sent]
        return round(median(lengths)) if self.short_speeds and lengths else None

    def warm_up(self) -> bool:
        """Send a first short request, and return whether the model answered in time."""
        with contextlib.suppress(TooSlow):
            request = ask("Count to twenty.", _FIRST_TOKENS, ignore_eos=True)
            self._send(request, _FIRST_SECONDS)
        return bool(self.replies)

    def run(self, workload: Workload) -> None:
        with contextlib.suppress(TooSlow):
            short = BUILT_IN["chat"] if workload.may_have_long_prompts else workload
            for request in self._questions(short):
                self.sent.append((request, self._send(request)))
            self._send_two_turns()
            if workload.may_have_long_prompts:
                self._send_full_prompts(workload)
            if workload.is_users_own:
                self._repeat_users_pair(workload)

    def _send_full_prompts(self, workload: Workload) -> None:
        """Time the workload's prompts in full, since speed depends on their length and text."""
        pace = Pace(prefill=self._reading, decode=self._generating)
        sized = workload.sized(pace, self.endpoint.loaded.context or 4096, LIMIT_SECONDS)
        requests = [self._shortened(r, _ANSWER_SECONDS) for r in _typical_requests(sized)]
        self.short_speeds, self.sent = self.speeds, []
        self._deadline = clock.now() + LONG_PROMPTS_SECONDS
        for request in requests:
            try:
                self.sent.append((request, self._send(request)))
            except Refused as error:
                raise BadInput(
                    f"A request of the workload was not answered. {error} If it is too long, pass "
                    "the --context that you use."
                ) from error

    def sample(self) -> Reply:
        """Request one more short answer, under its own time limit."""
        request = ask(f"Tell story {secrets.randbelow(10**6)}.", _MOST_TOKENS, ignore_eos=True)
        return self._send(self._shortened(request, _ANSWER_SECONDS / 3), _FIRST_SECONDS)

    def _send(self, request: Chat, limit: float | None = None) -> Reply:
        limit = limit or max(0.1, self._deadline - clock.now())
        try:
            self.replies.append(self.endpoint.chat(request, limit))
        except TooSlow:
            self.bound = (request.max_tokens + _tokens_in(request) / _PREFILL_RATIO) / limit
            raise
        return self.replies[-1]

    @property
    def _generating(self) -> float:
        """The decode speed, or a rough figure from the first reply if none could be timed."""
        return self.speeds.generating or self.replies[0].tokens / self.replies[0].seconds

    @property
    def _reading(self) -> float:
        rates = [(r.prompt_tokens - r.cached_tokens) / r.first_token_seconds for _, r in self.sent]
        return max([*rates, self._generating])

    def _shortened(self, request: Chat, seconds: float) -> Chat:
        affordable = max(_LEAST_TOKENS, round(seconds * self._generating))
        tokens = min(request.max_tokens, _MOST_TOKENS, affordable)
        return request.model_copy(update={"max_tokens": tokens})

    def _fits_time_and_context(self, request: Chat, seconds: float) -> bool:
        tokens, context = _tokens_in(request), self.endpoint.loaded.context or 4096
        return tokens < 0.7 * context and tokens / self._reading <= seconds

    def _questions(self, workload: Workload) -> Iterator[Chat]:
        """Yield a few of the workload's requests, or built-in chat if they are too long.

        The workload's own are preferred because the gain from speculation depends on the text.
        """
        own, chat = (
            [each.task("search", index)[0] for index in range(_ANSWERS) for each in source.classes]
            for source in (workload, BUILT_IN["chat"])
        )
        distinct = {str(request.messages): request for request in (*own, *chat)}.values()
        affordable = (
            r
            for r in distinct
            if r in chat or self._fits_time_and_context(r, _USERS_PROMPT_SECONDS / 2)
        )
        for request in itertools.islice(affordable, _ANSWERS):
            yield self._shortened(request, _ANSWER_SECONDS)

    def _send_two_turns(self) -> None:
        """Send a long, uncached prompt, and then a second turn that should reuse all of it."""
        room = min(_LONGEST_DOCUMENT, (self.endpoint.loaded.context or 4096) // 2)
        tokens = min(room, max(_SHORTEST_DOCUMENT, round(self._reading * _READING_SECONDS)))
        notes = document(secrets.token_hex(), tokens * _CHARACTERS_PER_TOKEN)
        first = ask(f"{notes}\nWhat happened here?", 2)
        self.sent.append((first, self._send(first)))
        turns = ({"role": "assistant", "content": "Repairs."}, {"role": "user", "content": "Why?"})
        second = first.model_copy(update={"messages": (*first.messages, *turns)})
        self._note_reuse(first, second, self._send(second), _USUAL_ANSWER, users_own=False)

    def _repeat_users_pair(self, workload: Workload) -> None:
        pairs = sorted(_consecutive_pairs(workload), key=lambda pair: _uncacheable_share(*pair))
        # Take the median pair, so that one unusual pair does not cause a finding.
        first, second = pairs[len(pairs) // 2]
        reply = None
        if _uncacheable_share(first, second) > 0 and self._fits_time_and_context(
            second, _USERS_PROMPT_SECONDS
        ):
            with contextlib.suppress(TooSlow, Refused):
                _, reply = (
                    self._send(r.model_copy(update={"max_tokens": 1})) for r in (first, second)
                )
        self._note_reuse(first, second, reply, second.max_tokens, users_own=True)

    def _note_reuse(
        self, first: Chat, second: Chat, reply: Reply | None, answer: int, users_own: bool
    ) -> None:
        shared, prefix = overlap(first, second)
        # Not every engine reports cached tokens, so the time to first token also bounds the count.
        reread = reply and min(
            reply.prompt_tokens - reply.cached_tokens,
            round(reply.first_token_seconds * self._reading),
        )
        self.reuse.append(
            Reuse(
                users_own=users_own,
                shared=shared,
                prefix=prefix,
                prompt_tokens=reply.prompt_tokens if reply else _tokens_in(second),
                answer_tokens=answer,
                reread_tokens=reread,
            )
        )


def _text(request: Chat) -> str:
    contents = (str(message.get("content") or "") for message in request.messages)
    return "\n".join([str(request.options.get("tools", "")), *contents])


def _tokens_in(request: Chat) -> int:
    return len(_text(request)) // _CHARACTERS_PER_TOKEN


def overlap(first: Chat, second: Chat) -> tuple[float, float]:
    """Return the fractions of `second` that occur anywhere in `first`, and in their prefix."""
    old, new = _text(first).split(), _text(second).split()
    old_phrases, new_phrases = (
        [tuple(words[at : at + _PHRASE_WORDS]) for at in range(len(words))] for words in (old, new)
    )
    known = set(old_phrases)
    prefix = len(list(itertools.takewhile(bool, map(operator.eq, old, new))))
    shared = max(prefix, sum(phrase in known for phrase in new_phrases))
    return shared / max(len(new), 1), prefix / max(len(new), 1)


def _uncacheable_share(first: Chat, second: Chat) -> float:
    shared, prefix = overlap(first, second)
    return shared - prefix


def _by_length(classes: Iterable[RequestClass]) -> list[Chat]:
    """Return a sample of the requests by length, which puts a conversation's turns in order."""
    purposes: tuple[Purpose, ...] = ("search", "confirm")
    requests = (
        turn
        for each in classes
        for purpose in purposes
        for turn in itertools.islice(each.turns(purpose), _PAIRS // 2)
    )
    return sorted(requests, key=_tokens_in)


def _typical_requests(workload: Workload) -> list[Chat]:
    """Return the requests at the quartiles of prompt length."""
    requests = _by_length(workload.classes)
    places = {len(requests) * part // (_ANSWERS + 1) for part in range(1, _ANSWERS + 1)}
    return [requests[place] for place in sorted(places)]


def _consecutive_pairs(workload: Workload) -> Iterator[tuple[Chat, Chat]]:
    return itertools.pairwise(_by_length([max(workload.classes, key=lambda each: each.weight)]))
