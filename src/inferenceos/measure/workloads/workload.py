"""Weighted classes of requests, with separate prompts for the search and for confirmation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import ConfigDict

from inferenceos.engines import Chat, Message
from inferenceos.measure.fingerprint import SYSTEM_ROLES
from inferenceos.record import Record

Purpose = Literal["search", "confirm"]
Task = tuple[Chat, ...]
"""Requests that are sent in order: a conversation's turns, with any other requests in between."""

TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")
"""The options of a request that change its prompt."""

_TEMPLATE_TOKENS = 40
# A single token may be only part of a UTF-8 character, and some engines fail on such an answer.
_PRIMER_ANSWER_TOKENS = 4
_MEDIA_CHARACTERS = 2000  # An image takes about as many tokens as a text of this length.
_MIN_ANSWER_TOKENS = 8
# Below about a third of their size, requests are mostly preamble and show no gain from speculation.
# They shrink further only to fit the context, or if they would take five times the time allowed.
_USUAL_MIN_SCALE, _MAX_OVERRUN, _MIN_SCALE = 0.35, 5, 0.05


class Pace(Record):
    """A setup's rough speed, which is used to size requests and to estimate durations."""

    # The report of `rollback` holds a pace, with the speeds under these documented names.
    model_config = ConfigDict(
        alias_generator=lambda name: {"prefill": "reading", "decode": "generating"}.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    prefill: float
    """The prefill speed, in tokens a second."""
    decode: float
    """The decode speed, in tokens a second."""
    characters_per_token: float = 4.0

    def seconds(self, prompt_tokens: float, tokens: float) -> float:
        return prompt_tokens / self.prefill + tokens / self.decode


class FollowUp(Chat):
    """A recorded request that continues a conversation from before the replayed excerpt."""

    known_messages: int
    """How many of its first messages were sent before the excerpt. A primer sends them again."""
    known_from: int
    """The number of the last request that sent those messages. Primers are sent in this order."""


def primer_for(messages: Sequence[Message], options: Mapping[str, Any]) -> Chat:
    """Return a request that puts these messages in the engine's KV cache.

    `options` come from the messages' own request. Only those that change the prompt are kept.
    """
    if messages[-1]["role"] in SYSTEM_ROLES:
        messages = (*messages, {"role": "user", "content": "Hello."})
    kept = {name: options[name] for name in TEMPLATE_OPTIONS if options.get(name)}
    return Chat(messages=tuple(messages), max_tokens=_PRIMER_ANSWER_TOKENS, options=kept)


def primers_of(task: Task) -> list[Chat]:
    """Return the untimed requests that fill the cache as it was when the task was recorded."""
    follow_ups = (turn for turn in task if isinstance(turn, FollowUp))
    return [
        primer_for(turn.messages[: turn.known_messages], turn.options)
        for turn in sorted(follow_ups, key=lambda turn: turn.known_from)
    ]


def continues(turn: Chat, earlier: Chat) -> bool:
    has_same_tools = turn.options.get("tools") == earlier.options.get("tools")
    return has_same_tools and turn.messages[: len(earlier.messages)] == earlier.messages


def conversations_in(task: Task) -> int:
    return sum(
        not any(continues(turn, earlier) for earlier in task[:number])
        for number, turn in enumerate(task)
    )


def longest_turn(turns: Iterable[Chat]) -> Chat:
    return max(turns, key=lambda turn: sum(map(len, _texts_of(turn))))


def _texts_of(turn: Chat) -> list[str]:
    calls = (each.get("tool_calls") for each in turn.messages)
    contents = (each.get("content") for each in turn.messages)
    parts = (part for each in contents for part in (each if isinstance(each, list) else [each]))
    texts = (turn.options.get("tools"), *calls, *map(_text_of, parts))
    return [str(each) for each in texts if each]


def _text_of(part: Any) -> Any:
    return part.get("text", str(part)[-_MEDIA_CHARACTERS:]) if isinstance(part, dict) else part


@dataclass(frozen=True)
class Size:
    """Scales a class's prompts and answers. At a `scale` of 1 they have their full length."""

    scale: float = 1.0
    context: int = 4096
    characters_per_token: float = 4.0

    def tokens(self, full: int) -> int:
        return max(min(full, _MIN_ANSWER_TOKENS), round(full * self.scale))

    def characters(self, full_tokens: float) -> int:
        return round(full_tokens * self.scale * self.characters_per_token)


@dataclass(frozen=True)
class RequestClass:
    name: str
    weight: float
    make: Callable[[Purpose, int, Size], Task]
    distinct: Mapping[Purpose, int]
    """The number of different tasks, for the search and for confirmation."""
    size: Size = field(default_factory=Size)
    primer: Chat | None = None
    """The prefix that most requests share. Real use caches it, so it is prefilled before timing."""
    usual_min_scale: float = _USUAL_MIN_SCALE

    def task(self, purpose: Purpose, index: int) -> Task:
        return self.make(purpose, index, self.size)

    def turns(self, purpose: Purpose) -> Iterator[Chat]:
        for index in range(self.distinct[purpose]):
            yield from self.task(purpose, index)

    def token_counts(self, count_primers: bool = True) -> tuple[float, int]:
        """Estimate one task's prefill and decode tokens, assuming that earlier turns are cached.

        With `count_primers`, the text that the task's own primers send is included. The class's
        shared primer never is.
        """

        def new_texts(task: Task) -> set[str]:
            cached = filter(None, [self.primer, *(() if count_primers else primers_of(task))])
            sent = {text for turn in task for text in _texts_of(turn)}
            return sent.difference(*map(_texts_of, cached))

        tasks = [self.task("search", index) for index in range(min(3, self.distinct["search"]))]
        if not count_primers:  # A recording's first excerpt has no primers, so it is not typical.
            tasks = list(filter(primers_of, tasks)) or tasks
        texts = map(new_texts, tasks)
        characters = sum(len(text) for distinct in texts for text in distinct)
        decoded = sum(turn.max_tokens for task in tasks for turn in task) // len(tasks)
        return _TEMPLATE_TOKENS + characters / len(tasks) / self.size.characters_per_token, decoded


@dataclass(frozen=True)
class Workload:
    name: str
    classes: tuple[RequestClass, ...]
    identity: str = ""
    """A digest of the requests in a user's file. It is empty for a built-in workload."""
    reuses_prompts: bool = False
    conversations: int = 0
    """For an agent's traffic, how many conversations take turns in a task. It is 0 otherwise."""
    time_multiplier: float = 1.0
    """Multiplies the time that its requests may take before they are shortened."""

    @property
    def is_users_own(self) -> bool:
        return bool(self.identity)

    @property
    def may_have_long_prompts(self) -> bool:
        """True for `long`, `agent` and any user's file: the workloads that get extra time."""
        return self.time_multiplier > 1

    @property
    def weights(self) -> dict[str, float]:
        return {each.name: each.weight for each in self.classes}

    def sized(self, pace: Pace, context: int, pass_seconds: float) -> "Workload":
        """Shorten the requests to fit the context, and to suit the time allowed.

        The aim is that one task of each class takes `pass_seconds` times `time_multiplier` in all.
        Requests have a minimum size, so they can take several times as long.
        """
        class_seconds = pass_seconds * self.time_multiplier / len(self.classes)
        classes = []
        for each in self.classes:
            full = replace(each, size=Size(1.0, context, pace.characters_per_token))
            prefilled, decoded = full.token_counts()
            # Scaling does not shorten the primers, so their time is left out here.
            scale_for_time = class_seconds / pace.seconds(*full.token_counts(count_primers=False))
            scale = max(
                scale_for_time, min(each.usual_min_scale, _MAX_OVERRUN * scale_for_time), _MIN_SCALE
            )
            # Leave room in the context, since code takes up to twice the tokens that its length
            # suggests. Unless the context is tiny, a prompt of over half of it is exempt: the
            # built-in ones of that size were made to fit, and a user's prompts are never shortened.
            is_exempt = prefilled > context / 2 and context >= 1024
            scale_for_context = 1.0 if is_exempt else context / (2 * prefilled + decoded)
            # Round down to a twentieth, so that a repeated tune sends the same requests.
            scale = max(_MIN_SCALE, int(min(1.0, scale, scale_for_context) * 20) / 20)
            classes.append(replace(full, size=replace(full.size, scale=scale)))
        return replace(self, classes=tuple(classes))

    def pass_seconds(self, pace: Pace) -> float:
        """Estimate the time for one task of each class."""
        return sum(pace.seconds(*each.token_counts()) for each in self.classes)


def ask(text: str, max_tokens: int, **options: Any) -> Chat:
    message = {"role": "user", "content": text}
    return Chat(messages=(message,), max_tokens=max_tokens, options={"temperature": 0, **options})
