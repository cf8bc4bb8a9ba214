"""Weighted classes of requests, with separate prompts for the search and for confirmation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from inferenceos.engines import Chat
from inferenceos.record import Record

Purpose = Literal["search", "confirm"]
Task = tuple[Chat, ...]
"""The turns of one conversation, sent in order."""

_TEMPLATE_TOKENS = 40
_LEAST_TOKENS = 8
# Below about a third of their size, requests are mostly preamble and speculation cannot show.
# So they shrink further only for an engine that would overrun its time five times even then.
_USUAL_FLOOR, _OVERRUN, _CRAWLING_FLOOR = 0.35, 5, 0.05


class Pace(Record):
    """How fast a setup is, roughly: enough to size requests and to announce times."""

    reading: float
    generating: float
    characters_per_token: float = 4.0

    def seconds(self, prompt_tokens: float, tokens: float) -> float:
        return prompt_tokens / self.reading + tokens / self.generating


@dataclass(frozen=True)
class Size:
    scale: float = 1.0
    context: int = 4096
    characters_per_token: float = 4.0

    def tokens(self, full: int) -> int:
        return max(min(full, _LEAST_TOKENS), round(full * self.scale))

    def characters(self, full_tokens: float) -> int:
        return round(full_tokens * self.scale * self.characters_per_token)


@dataclass(frozen=True)
class RequestClass:
    name: str
    weight: float
    make: Callable[[Purpose, int, Size], Task]
    distinct: Mapping[Purpose, int]
    """How many tasks there are with no text in common."""
    size: Size = field(default_factory=Size)
    primer: Chat | None = None
    """What most requests open with. In real use it is cached, so it is read before the timing."""

    def task(self, purpose: Purpose, index: int) -> Task:
        return self.make(purpose, index, self.size)

    def token_counts(self) -> tuple[float, int]:
        """Roughly what one task reads and writes, if earlier turns are reused."""
        tasks = [self.task("search", index) for index in range(min(3, self.distinct["search"]))]
        cached = self.primer.messages if self.primer else ()
        fresh = (each for task in tasks for each in task[-1].messages if each not in cached)
        text = sum(len(str(message.get("content", ""))) for message in fresh)
        written = sum(turn.max_tokens for task in tasks for turn in task) // len(tasks)
        return _TEMPLATE_TOKENS + text / len(tasks) / self.size.characters_per_token, written


@dataclass(frozen=True)
class Workload:
    name: str
    classes: tuple[RequestClass, ...]
    identity: str = ""
    """Differs whenever the requests do."""
    reuses_prompts: bool = False
    patience: float = 1.0
    """How much longer than usual its requests may take before they are shortened."""

    @property
    def is_users_own(self) -> bool:
        return bool(self.identity)

    @property
    def has_long_prompts(self) -> bool:
        return self.patience > 1

    @property
    def weights(self) -> dict[str, float]:
        return {each.name: each.weight for each in self.classes}

    def sized(self, pace: Pace, context: int, pass_seconds: float) -> "Workload":
        """Shortens the requests, where need be, so that one of each class takes about that long."""
        allowed = pass_seconds * self.patience / len(self.classes)
        classes = []
        for each in self.classes:
            full = replace(each, size=Size(1.0, context, pace.characters_per_token))
            read, written = full.token_counts()
            share = allowed / pace.seconds(read, written)
            scale = max(share, min(_USUAL_FLOOR, _OVERRUN * share), _CRAWLING_FLOOR)
            # Code takes up to twice the tokens that its length suggests.
            room = 1.0 if read > context / 2 and context >= 1024 else context / (2 * read + written)
            # In steps of a twentieth, so that a repeated tune sends the same requests.
            scale = max(_CRAWLING_FLOOR, int(min(1.0, scale, room) * 20) / 20)
            classes.append(replace(full, size=replace(full.size, scale=scale)))
        return replace(self, classes=tuple(classes))

    def pass_seconds(self, pace: Pace) -> float:
        return sum(pace.seconds(*each.token_counts()) for each in self.classes)


def ask(text: str, max_tokens: int, **options: Any) -> Chat:
    message = {"role": "user", "content": text}
    return Chat(messages=(message,), max_tokens=max_tokens, options={"temperature": 0, **options})
