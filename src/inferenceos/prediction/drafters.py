"""What each of llama.cpp's n-gram methods would draft, given the same text."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

from inferenceos.cards.ngram import Lookup

Tokens = tuple[int, ...]


class Text:
    """A prompt and its answer, indexed once for every setting that is replayed over them."""

    def __init__(
        self, prompt: Sequence[int], answer: Sequence[int], previous: "Text | None" = None
    ) -> None:
        self.tokens: Tokens = (*prompt, *answer)
        self.prompt_length = len(prompt)
        self.starts = cache(self._starts)
        self.remembered = cache(self._remembered)
        self._previous = previous

    def _starts(self, size: int) -> dict[Tokens, list[int]]:
        """Where each run of that many tokens begins. The engine never matches at position 0."""
        starts = defaultdict(list)
        for at in range(1, len(self.tokens) - size + 1):
            starts[self.tokens[at : at + size]].append(at)
        return dict(starts)

    def _remembered(self, size: int) -> dict[Tokens, int]:
        """What last followed each run of that many tokens, in the requests before this one."""
        if (last := self._previous) is None:
            return {}
        runs = range(len(last.tokens) - size)
        return last.remembered(size) | {
            last.tokens[at : at + size]: last.tokens[at + size] for at in runs
        }

    def earlier(self, run: Tokens, before: int) -> list[int]:
        starts = self.starts(len(run)).get(run, [])
        return starts[: bisect_left(starts, before)]


class Drafter:
    """Drafts for one request. `known` counts the tokens so far, the newest included."""

    def __init__(self, lookup: Lookup, text: Text) -> None:
        self.match, self.length, self.least = lookup[1:]
        self.text = text

    def draft(self, known: int) -> Tokens:
        raise NotImplementedError

    def learn(self, accepted: int) -> None:
        """Hears how much of its last draft was right."""

    def _last_words(self, known: int) -> Tokens:
        return self.text.tokens[known - self.match : known]


class _Simple(Drafter):
    """What followed the latest match."""

    def draft(self, known: int) -> Tokens:
        starts = self.text.earlier(self._last_words(known), known - 1 - self.match)
        if not starts or known <= self.match + self.length + 2:
            return ()
        first = starts[-1] + self.match
        draft = self.text.tokens[first : min(first + self.length, known - 1)]
        return draft if len(draft) >= self.match else ()


class _Map(Drafter):
    """What followed the first match indexed, but no more than was right for it last time.

    map-k4v also wants a majority among the sequels up to that match, which the first always has.
    """

    def __init__(self, lookup: Lookup, text: Text) -> None:
        super().__init__(lookup, text)
        self._allowed: dict[Tokens, int] = {}
        self._key: Tokens = ()
        # The engine takes each prompt to continue the last, and does not index that much again.
        # So in steady use it sees little but the answer.
        self._blind = text.prompt_length - self.match - self.length

    def draft(self, known: int) -> Tokens:
        self._key, span = self._last_words(known), self.match + self.length
        starts = [at for at in self.text.earlier(self._key, known - 2 - span) if at >= self._blind]
        if not starts:
            return ()
        first = starts[0] + self.match
        return self.text.tokens[first : first + self._allowed.get(self._key, self.length)]

    def learn(self, accepted: int) -> None:
        self._allowed[self._key] = accepted


class _Mod(Drafter):
    """A chain through a table of each run's latest successor, which outlives the request."""

    # It takes in the answer in chunks, and starts afresh after a streak of poor drafts.
    _CHUNK, _POOR_SHARE, _POOR_STREAK = 32, 0.25, 5

    def __init__(self, lookup: Lookup, text: Text) -> None:
        super().__init__(lookup, text)
        self._indexed = text.prompt_length - self.match
        self._drafted = self._poor = 0

    def draft(self, known: int) -> Tokens:
        if self._indexed + self._CHUNK < known - 1:
            self._indexed = known - 1 - self.match
        run, draft = self._last_words(known), list[int]()
        remembered = self.text.remembered(self.match)
        while len(draft) < self.length:
            if starts := self.text.earlier(run, self._indexed):
                draft.append(self.text.tokens[starts[-1] + self.match])
            elif run in remembered:
                draft.append(remembered[run])
            else:
                break
            run = (*run[1:], draft[-1])
        self._drafted = len(draft)
        return tuple(draft) if len(draft) >= self.least else ()

    def learn(self, accepted: int) -> None:
        self._poor = self._poor + 1 if accepted < self._POOR_SHARE * self._drafted else 0
        if self._poor >= self._POOR_STREAK:
            self._poor = self._indexed = 0


class _Cache(Drafter):
    """The commonest successor of the longest run that the prompt has enough evidence for."""

    _LENGTH = 8
    _EVIDENCE = ((4, 1, 0.5), (3, 1, 0.5), (2, 2, 0.5), (1, 2, 0.66))  # Run, sightings, share.

    def draft(self, known: int) -> Tokens:
        tokens, run = self.text.tokens, self.text.tokens[max(known - 4, 0) : known]
        draft: list[int] = []
        while len(draft) < self._LENGTH:
            for size, sightings, share in self._EVIDENCE:
                starts = self.text.earlier(run[-size:], self.text.prompt_length - size + 1)
                if len(starts) >= sightings:
                    ((token, count),) = Counter(tokens[at + size] for at in starts).most_common(1)
                    if count >= share * len(starts):
                        break
            else:
                break
            draft.append(token)
            run = (*run[1:], token)
        return tuple(draft)


_DRAFTERS = {"simple": _Simple, "map-k": _Map, "map-k4v": _Map, "mod": _Mod, "cache": _Cache}


def drafter_for(lookup: Lookup, text: Text) -> Drafter:
    return _DRAFTERS[lookup.method](lookup, text)
