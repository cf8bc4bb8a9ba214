"""The prompts that both setups answer token by token, and the record of their answers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from inferenceos.engines import Build, Chat, Server, build_for
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import ask
from inferenceos.record import Record
from inferenceos.setup import Setup

Distribution = dict[int, float]

PASSAGE_TOKENS = 48
_TINY = 1e-9
# A token is in a near tie if it is at least this share as likely as the top token. Rounding can
# swap such tokens, but no others.
_NEAR_TIE = 0.4
_PASSAGES = (
    "Describe a walk through a forest in autumn.",
    "Explain why the sea is salty.",
    "Copy this text, changing nothing: The old clock in the hall struck nine, and the cat woke up. "
    "It stretched, looked out at the rain, and went back to sleep beside the stove until morning.",
)
_KNOWN_ANSWERS = {
    "fact: capital": ("What is the capital of France?", 12, ("Paris",)),
    "fact: planet": ("Which planet is known as the Red Planet?", 16, ("Mars",)),
    "arithmetic: sum": ("What is 2 + 3?", 14, ("5",)),
    "arithmetic: product": ("What is 6 times 7?", 14, ("42",)),
    "JSON keys": (
        'Write a JSON object with the keys "city" and "year", for Lima in 1990. Only the JSON.',
        28,
        ('"city":', '"year":'),
    ),
    "tool call in text": (
        'To get the weather, reply with get_weather("CITY") and nothing else. Get it for Oslo.',
        14,
        ("get_weather(", "Oslo"),
    ),
}


class Probe(NamedTuple):
    name: str
    request: Chat
    expected: tuple[str, ...] = ()
    """Text that a right answer contains. It is empty for an open-ended passage."""


class Trace(Record):
    """A setup's greedy answer, with its next-token distribution at each step."""

    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    distributions: tuple[Distribution, ...]
    text: str


class RetokenizingServer:
    """Wraps a server and tokenizes its input again, since two engines may tokenize differently."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.detokenize = server.detokenize

    def next_token(self, tokens: Sequence[int]) -> tuple[Distribution, bool]:
        return self._server.next_token(self._retokenize(tokens))

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        """Generate tokens that stay the same when they are turned into text and tokenized again.

        Where they would change, generation continues from the retokenized form.
        """
        prompt = self._retokenize(tokens)
        generated = self._server.generate(prompt, count)
        for kept in range(1, len(generated)):
            if self._retokenize(so_far := [*prompt, *generated[:kept]]) != so_far:
                return [*generated[:kept], *self.generate(so_far, count - kept)]
        return generated

    def _retokenize(self, tokens: Sequence[int]) -> list[int]:
        return self._server.tokenize(self.detokenize(tokens))


def for_teacher_forcing(
    server: Server, setups: Sequence[Setup], builds: Sequence[Build]
) -> Server | RetokenizingServer:
    """Wrap the server to tokenize its input again, if only one setup's engine takes token ids."""
    differ = len({build_for(each, builds).capabilities.takes_token_ids for each in setups}) > 1
    return RetokenizingServer(server) if differ else server


def ask_without_thinking(text: str, max_tokens: int, **options: Any) -> Chat:
    """Build a request with thinking turned off, since thinking would use up `max_tokens`."""
    return ask(text, max_tokens, chat_template_kwargs={"enable_thinking": False}, **options)


def passages(tokens: int) -> list[Probe]:
    return [
        Probe(f"passage {number}", ask_without_thinking(text, tokens))
        for number, text in enumerate(_PASSAGES, 1)
    ]


def probes(recall_characters: int, passage_tokens: int = PASSAGE_TOKENS) -> list[Probe]:
    recall = (
        f"The password is marmalade. Remember it.\n\n{document('recall', recall_characters)}\n\n"
        "What is the password?"
    )
    return [
        *passages(passage_tokens),
        *(
            Probe(name, ask_without_thinking(q, count), right)
            for name, (q, count, right) in _KNOWN_ANSWERS.items()
        ),
        Probe("recall", ask_without_thinking(recall, 16), ("marmalade",)),
    ]


def trace(server: Server, request: Chat) -> Trace:
    """Record the server's greedy answer and its distributions.

    Each request asks for one token, because with speculative decoding only the first token of a
    request has probabilities.
    """
    prompt, tokens, distributions = server.prompt_tokens(request), list[int](), []
    while len(tokens) < request.max_tokens:
        distribution, ended = server.next_token([*prompt, *tokens])
        if not distribution:
            break
        distributions.append(distribution)
        tokens.append(max(distribution, key=distribution.__getitem__))
        if ended:
            break
    text = server.detokenize(tokens[:-1] if tokens and ended else tokens)
    return Trace(prompt=prompt, tokens=tokens, distributions=distributions, text=text)


def teacher_force(
    server: Server | RetokenizingServer, prompt: Sequence[int], tokens: Sequence[int]
) -> list[Distribution]:
    """Return the server's distribution before each of these tokens (teacher forcing)."""
    return [server.next_token([*prompt, *tokens[:count]])[0] for count in range(len(tokens))]


def is_near_top(token: int, distribution: Distribution) -> bool:
    return distribution.get(token, 0) >= _NEAR_TIE * max(distribution.values(), default=1)


def could_have_written(server: Server, request: Chat, text: str) -> bool:
    """Return whether the text is the server's greedy answer, or differs only at near ties."""
    prompt, tokens = server.prompt_tokens(request), server.tokenize(text)
    steps = list(zip(tokens, teacher_force(server, prompt, tokens), strict=True))
    if not all(is_near_top(token, distribution) for token, distribution in steps):
        return False
    took_runner_up = any(
        distribution[token] < max(distribution.values()) for token, distribution in steps
    )
    # Text that follows the greedy answer exactly must also end where that answer does.
    return (
        took_runner_up
        or len(tokens) >= request.max_tokens
        or server.next_token([*prompt, *tokens])[1]
    )


def divergence(reference: Distribution, other: Distribution) -> float:
    """Return the KL divergence over the reference's top tokens, with one bin for the rest."""
    # A token that is missing from `other` is at most as likely as the least likely token there.
    lowest = min(other.values(), default=0.0)
    bins = [
        (p, other.get(token, lowest))
        for token, p in reference.items()
        if token in other or p > lowest
    ]
    bins.append((1 - sum(p for p, _ in bins), 1 - sum(other.get(token, 0) for token in reference)))
    return max(0.0, sum(p * math.log(p / max(q, _TINY)) for p, q in bins if p > 1e-6))
