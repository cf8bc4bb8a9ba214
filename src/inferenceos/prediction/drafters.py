"""Simulates the drafts of each of llama.cpp's n-gram speculation methods."""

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
        """Map each n-gram of that size to its positions. The engine never matches at position 0."""
        starts = defaultdict(list)
        for at in range(1, len(self.tokens) - size + 1):
            starts[self.tokens[at : at + size]].append(at)
        return dict(starts)

    def _remembered(self, size: int) -> dict[Tokens, int]:
        """Map each n-gram of that size to the token that last followed it in earlier requests."""
        if (last := self._previous) is None:
            return {}
        positions = range(len(last.tokens) - size)
        return last.remembered(size) | {
            last.tokens[at : at + size]: last.tokens[at + size] for at in positions
        }

    def earlier(self, ngram: Tokens, before: int) -> list[int]:
        """Return the positions below `before` at which the n-gram starts."""
        starts = self.starts(len(ngram)).get(ngram, [])
        return starts[: bisect_left(starts, before)]


class Drafter:
    """Drafts for one request. `known` is the number of tokens so far, including the newest."""

    def __init__(self, lookup: Lookup, text: Text) -> None:
        self.match, self.length, self.least = lookup[1:]
        self.text = text

    def draft(self, known: int) -> Tokens:
        raise NotImplementedError

    def learn(self, accepted: int) -> None:
        """Record how many tokens of the last draft were accepted."""

    def _last_ngram(self, known: int) -> Tokens:
        return self.text.tokens[known - self.match : known]


class _Simple(Drafter):
    """Drafts the tokens that followed the latest match."""

    def draft(self, known: int) -> Tokens:
        starts = self.text.earlier(self._last_ngram(known), known - 1 - self.match)
        if not starts or known <= self.match + self.length + 2:
            return ()
        first = starts[-1] + self.match
        draft = self.text.tokens[first : min(first + self.length, known - 1)]
        return draft if len(draft) >= self.match else ()


class _Map(Drafter):
    """Drafts what followed the first indexed match, up to the length that was last accepted.

    map-k4v also requires a majority among the continuations up to that match. The first match
    always has one, so this class simulates both methods.
    """

    def __init__(self, lookup: Lookup, text: Text) -> None:
        super().__init__(lookup, text)
        self._length_limits: dict[Tokens, int] = {}
        self._key: Tokens = ()
        # The engine assumes that each prompt continues the previous one, so it skips as many tokens
        # as it indexed before. After a few requests it therefore indexes little besides the answer.
        self._first_indexed = text.prompt_length - self.match - self.length

    def draft(self, known: int) -> Tokens:
        self._key, span = self._last_ngram(known), self.match + self.length
        starts = [
            at for at in self.text.earlier(self._key, known - 2 - span) if at >= self._first_indexed
        ]
        if not starts:
            return ()
        first = starts[0] + self.match
        return self.text.tokens[first : first + self._length_limits.get(self._key, self.length)]

    def learn(self, accepted: int) -> None:
        self._length_limits[self._key] = accepted


class _Mod(Drafter):
    """Drafts token by token from a table of each n-gram's latest successor.

    The engine keeps the table between requests.
    """

    # The engine indexes the answer in chunks, and resets after a streak of poorly accepted drafts.
    _CHUNK, _POOR_SHARE, _POOR_STREAK = 32, 0.25, 5

    def __init__(self, lookup: Lookup, text: Text) -> None:
        super().__init__(lookup, text)
        self._indexed = text.prompt_length - self.match
        self._drafted = self._poor = 0

    def draft(self, known: int) -> Tokens:
        if self._indexed + self._CHUNK < known - 1:
            self._indexed = known - 1 - self.match
        ngram, draft = self._last_ngram(known), list[int]()
        remembered = self.text.remembered(self.match)
        while len(draft) < self.length:
            if starts := self.text.earlier(ngram, self._indexed):
                draft.append(self.text.tokens[starts[-1] + self.match])
            elif ngram in remembered:
                draft.append(remembered[ngram])
            else:
                break
            ngram = (*ngram[1:], draft[-1])
        self._drafted = len(draft)
        return tuple(draft) if len(draft) >= self.least else ()

    def learn(self, accepted: int) -> None:
        self._poor = self._poor + 1 if accepted < self._POOR_SHARE * self._drafted else 0
        if self._poor >= self._POOR_STREAK:
            self._poor = self._indexed = 0


class _Cache(Drafter):
    """Drafts the token that most often follows the last n-gram in the prompt.

    It uses the longest n-gram that meets the limits in `_EVIDENCE`.
    """

    _LENGTH = 8
    # Each entry holds an n-gram size, its minimum count, and the successor's minimum share.
    _EVIDENCE = ((4, 1, 0.5), (3, 1, 0.5), (2, 2, 0.5), (1, 2, 0.66))

    def draft(self, known: int) -> Tokens:
        tokens, ngram = self.text.tokens, self.text.tokens[max(known - 4, 0) : known]
        draft: list[int] = []
        while len(draft) < self._LENGTH:
            for size, min_count, min_share in self._EVIDENCE:
                starts = self.text.earlier(ngram[-size:], self.text.prompt_length - size + 1)
                if len(starts) >= min_count:
                    ((token, count),) = Counter(tokens[at + size] for at in starts).most_common(1)
                    if count >= min_share * len(starts):
                        break
            else:
                break
            draft.append(token)
            ngram = (*ngram[1:], token)
        return tuple(draft)


_DRAFTERS = {"simple": _Simple, "map-k": _Map, "map-k4v": _Map, "mod": _Mod, "cache": _Cache}


def drafter_for(lookup: Lookup, text: Text) -> Drafter:
    return _DRAFTERS[lookup.method](lookup, text)
