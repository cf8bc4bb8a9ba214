"""Checks that need no reference answer. Each returns what went wrong, or None."""

from collections.abc import Callable
from typing import NamedTuple

from inferenceos.engines import Chat, Message, Server
from inferenceos.errors import Refused
from inferenceos.measure.parallel import concurrently
from inferenceos.measure.quality.probes import ask_without_thinking, could_have_written
from inferenceos.measure.quality.text import contains, flaw
from inferenceos.measure.workloads.documents import document

# `cached_turns` fails only if it fails with all three secrets: a small model may be wrong once by
# chance, but a fault in the engine shows every time.
_SECRETS = ("walnut", "trumpet", "glacier")
_MARKERS = ("zebra4471", "quartz9083", "violin2256", "cactus7719")
_WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


TOOL_REQUEST = ask_without_thinking("What is the weather in Oslo?", 48, tools=[_WEATHER_TOOL])
TOOL_WORDS = ("get_weather", "Oslo")


def _context_tokens(server: Server) -> int:
    return server.loaded.context or 4096


def long_answer(server: Server) -> str | None:
    """Check long answers, since some faults appear only after a hundred good tokens.

    It fails only if all three stories are flawed, since one sampled story can go wrong by chance.
    """
    tokens, problem = min(256, _context_tokens(server) - 64), None
    for seed, subject in enumerate(("fisherman", "baker", "shepherd")):
        prompt = f"Tell a long story about a {subject} who travels to the mountains."
        reply = server.chat(
            ask_without_thinking(prompt, tokens, temperature=0.7, seed=seed, ignore_eos=True)
        )
        if not (problem := flaw(reply.text, prose=True)):
            return None
    return f"{tokens} tokens were {problem}"


def cached_turns(server: Server) -> str | None:
    """Check that reusing the KV cache does not corrupt the answers in a conversation."""
    problems = (_cached_against_uncached(server, secret) for secret in _SECRETS)
    first = next(problems)
    return first if first and all(problems) else None


def _cached_against_uncached(server: Server, secret: str) -> str | None:
    notes = document(secret, min(1400, _context_tokens(server) // 2))
    history: list[Message] = []
    for user_text in (
        "Good morning.",
        f"{notes}\nMy secret word is {secret}.",
        "What is my secret word?",
    ):
        history.append({"role": "user", "content": user_text})
        reply = server.chat(_turn(history))
        if problem := flaw(reply.text):
            return f"turn {len(history) // 2 + 1} was {problem}"
        history.append({"role": "assistant", "content": reply.text})
    # Regenerate the last answer. Then do so without the first turn, as clients do to save context.
    for messages in (history[:-1], history[2:-1]):
        cached = server.chat(_turn(messages)).text
        if not contains(cached, (secret,)):
            fresh = server.chat(_turn(messages, cache_prompt=False)).text
            worse = contains(fresh, (secret,)) or (flaw(cached) and not flaw(fresh))
            # The uncached request has refilled the KV cache, so `could_have_written` does not use
            # the cache contents that are under suspicion.
            if worse and not could_have_written(server, _turn(messages), cached):
                return "an answer was wrong with a reused KV cache, and right with a fresh one"
    return None


def _turn(history: list[Message], **options: object) -> Chat:
    return ask_without_thinking("", 12, **options).model_copy(update={"messages": tuple(history)})


def concurrent_slots(server: Server) -> str | None:
    """Check that no text leaks between requests that run at the same time."""
    markers = _MARKERS[: min(server.loaded.slots or 1, _context_tokens(server) // 128)]
    if len(markers) < 2:
        return None
    # The second round reuses slots and cached prompts that held other requests' text.
    for order in (markers, markers[::-1]):
        requests = [
            ask_without_thinking(f"My code is {marker}. Repeat my code.", 12) for marker in order
        ]
        for marker, reply in zip(order, concurrently(server.chat, requests), strict=True):
            if any(other[:-4] in reply.text.lower() for other in markers if other != marker):
                return "one request's text appeared in the answer to another"
    return None


class MissedCall(NamedTuple):
    problem: str
    text: str = ""
    """The text that the model generated instead of the expected call."""


def tool_call(server: Server) -> MissedCall | None:
    try:
        reply = server.chat(TOOL_REQUEST)
    except Refused:
        return MissedCall("the engine refused a request with tools")
    if contains(reply.tool_calls, TOOL_WORDS):
        return None
    if not reply.tool_calls:
        return MissedCall("no call was made", reply.text)
    # The engine's parser consumed the raw text of the wrong call, so generate it again.
    tokens = server.generate(server.prompt_tokens(TOOL_REQUEST), TOOL_REQUEST.max_tokens)
    return MissedCall("a wrong call was made", server.detokenize(tokens))


EXERCISES: dict[str, Callable[[Server], str | None]] = {
    "long answer": long_answer,
    "cached turns": cached_turns,
    "concurrent slots": concurrent_slots,
}
