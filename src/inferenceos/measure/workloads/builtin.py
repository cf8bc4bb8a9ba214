"""The built-in workloads."""

from dataclasses import replace
from functools import cache, partial
from importlib import resources

from inferenceos.measure.workloads.agent import coding_task
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import Purpose, RequestClass, Size, Task, Workload, ask

_SEARCH_TEXTS = 3
_CHAT_TOKENS, _EDIT_TOKENS, _SHORT_TOKENS = 96, 160, 32
_ORDINARY_TEMPERATURE = 0.7
_LONG_SHARE, _AGENT_SHARE = 0.8, 0.45
# In `mixed`, a prompt that fills the context would take longer than all the other classes.
_MIXED_DOCUMENT_TOKENS = 1280
# Classes that are mostly prefill vary little, so on a slow model they may shrink further.
_PREFILL_MIN_SCALE = 0.25


@cache
def _texts(name: str, purpose: Purpose) -> list[str]:
    file = resources.files("inferenceos.measure.workloads") / "texts" / f"{name}.txt"
    texts = file.read_text(encoding="utf-8").strip().split("\n---\n")
    if name == "chat":  # `chat` and `chat-warm` each take half of this file.
        return texts[: 2 * _SEARCH_TEXTS] if purpose == "search" else texts[2 * _SEARCH_TEXTS :]
    return texts[:_SEARCH_TEXTS] if purpose == "search" else texts[_SEARCH_TEXTS:]


def _pick(texts: list[str], index: int) -> str:
    """Return the text at `index`. A reused text gets a numbered prefix to make it distinct."""
    repeat, position = divmod(index, len(texts))
    return f"Request {repeat + 1}. {texts[position]}" if repeat else texts[position]


def _chat(sampled: bool, purpose: Purpose, index: int, size: Size) -> Task:
    text = _pick(_texts("chat", purpose)[sampled::2], index)
    sampling = {"temperature": _ORDINARY_TEMPERATURE, "seed": index} if sampled else {}
    return (ask(text, size.tokens(_CHAT_TOKENS), **sampling),)


def _edit(name: str, purpose: Purpose, index: int, size: Size) -> Task:
    instruction, body = _pick(_texts(name, purpose), index).split("\n\n", 1)
    if size.scale < 1:
        body = body[: round(len(body) * size.scale)].rsplit(" ", 1)[0].rstrip()
    return (ask(f"{instruction}\n\n{body}", size.tokens(_EDIT_TOKENS)),)


def _long(max_prompt_tokens: float, purpose: Purpose, index: int, size: Size) -> Task:
    tokens = min(max_prompt_tokens, size.context * _LONG_SHARE - _SHORT_TOKENS)
    notes = document(f"long {purpose} {index}", size.characters(tokens))
    return (
        ask(f"{notes}\n\nWhat are the main problems in these notes?", size.tokens(_SHORT_TOKENS)),
    )


def _agent(
    max_prompt_tokens: float, with_helpers: bool, purpose: Purpose, index: int, size: Size
) -> Task:
    tokens = min(max_prompt_tokens, size.context * _AGENT_SHARE)
    return coding_task(f"agent {purpose} {index}", tokens, size, with_helpers)


# The number of distinct prompts in a class that is read from texts/, and in a generated one.
_WRITTEN_COUNTS: dict[Purpose, int] = {"search": _SEARCH_TEXTS, "confirm": 7}
_GENERATED_COUNTS: dict[Purpose, int] = {"search": 64, "confirm": 640}
_CHAT = (
    RequestClass("chat", 1, partial(_chat, False), _WRITTEN_COUNTS),
    # "Warm" refers to the temperature: these answers are sampled, and those of "chat" are greedy.
    RequestClass("chat-warm", 1, partial(_chat, True), _WRITTEN_COUNTS),
)
_EDIT = (
    RequestClass("edit-code", 1, partial(_edit, "code"), _WRITTEN_COUNTS),
    RequestClass("edit-prose", 1, partial(_edit, "prose"), _WRITTEN_COUNTS),
)
_LONG = RequestClass("long", 1, partial(_long, float("inf")), _GENERATED_COUNTS)
_AGENT = RequestClass("agent", 1, partial(_agent, 8192, True), _GENERATED_COUNTS)
_MIXED = (
    *_CHAT,
    *_EDIT,
    replace(_LONG, make=partial(_long, _MIXED_DOCUMENT_TOKENS), usual_min_scale=_PREFILL_MIN_SCALE),
    replace(
        _AGENT,
        make=partial(_agent, _MIXED_DOCUMENT_TOKENS / 2, False),
        usual_min_scale=_PREFILL_MIN_SCALE,
    ),
)

BUILT_IN = {
    "mixed": Workload("mixed", _MIXED, reuses_prompts=True),
    "chat": Workload("chat", _CHAT),
    "edit": Workload("edit", _EDIT),
    "long": Workload("long", (_LONG,), time_multiplier=4),
    "agent": Workload("agent", (_AGENT,), reuses_prompts=True, conversations=3, time_multiplier=2),
}
