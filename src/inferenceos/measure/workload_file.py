"""The user's own requests: OpenAI-style JSON Lines or JSON, or plain text."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from inferenceos.digests import text_digest
from inferenceos.engines import Chat
from inferenceos.errors import BadInput
from inferenceos.measure.builtin import BUILT_IN
from inferenceos.measure.workload import Purpose, RequestClass, Size, Task, Workload
from inferenceos.units import MIB, size_text

MAX_FILE_BYTES = 128 * MIB
MAX_CLASSES = 8
_KEPT_REQUESTS = 256  # For each class; no tune sends more.
_DEFAULT_TOKENS = 128
_HONOURED = (
    "temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "stop", "repeat_penalty",
    "presence_penalty", "frequency_penalty", "tools", "tool_choice", "response_format",
    "chat_template_kwargs", "ignore_eos",
)  # fmt: skip
RECORDED = ("messages", "max_tokens", "max_completion_tokens", *_HONOURED)


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class _Request(BaseModel):
    model_config = ConfigDict(extra="allow")
    messages: list[_Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    class_name: str = Field("requests", alias="class", min_length=1, max_length=40)


def workload_name(reference: str) -> str:
    """What setups are saved under: a built-in name, or a file's whole path."""
    if reference.lower() in BUILT_IN:
        return reference.lower()
    return str(Path(reference).expanduser().resolve())


def load_workload(reference: str) -> Workload:
    name = workload_name(reference)
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = Path(name)
    by_class: dict[str, dict[str, Chat]] = {}
    for place, entry in _entries(path):
        class_name, chat = _request(entry, f"{path}, {place}")
        by_class.setdefault(class_name, {}).setdefault(json.dumps(chat.messages), chat)
    if not by_class:
        raise BadInput(f"{path} holds no requests. Give it one prompt or JSON request a line.")
    if len(by_class) > MAX_CLASSES:
        raise BadInput(f"{path} has {len(by_class)} classes, and the limit is {MAX_CLASSES}.")
    chats = {key: _sample(list(found.values())) for key, found in by_class.items()}
    classes = [_request_class(path, key, len(by_class[key]), chats[key]) for key in chats]
    openings = [str(chat.messages[0])[:1000] for found in chats.values() for chat in found]
    return Workload(
        name,
        tuple(classes),
        identity=text_digest(chats),
        reuses_prompts=len(set(openings)) < len(openings),
        patience=4,
    )


def _sample(chats: list[Chat]) -> list[Chat]:
    """Shuffled, so that a file sorted by length or date does not split into unlike halves."""
    return random.Random(0).sample(chats, min(len(chats), _KEPT_REQUESTS))


def _request_class(path: Path, name: str, weight: int, chats: list[Chat]) -> RequestClass:
    if len(chats) < 2:
        raise BadInput(
            f"{path} has only one distinct prompt in the class {name!r}. It needs two or more, "
            "so that the result is confirmed on prompts that the search did not use."
        )
    split = max(1, len(chats) // 3)
    pools: dict[Purpose, list[Chat]] = {"search": chats[:split], "confirm": chats[split:]}
    counts = {purpose: len(pool) for purpose, pool in pools.items()}
    return RequestClass(name, weight, partial(_task, pools), counts, primer=_primer(chats))


def _primer(chats: list[Chat]) -> Chat | None:
    """The system prompt and tools that over half of the requests share."""
    openings = [json.dumps([chat.messages[0], chat.options.get("tools")]) for chat in chats]
    ((commonest, count),) = Counter(openings).most_common(1)
    first, tools = json.loads(commonest)
    if 2 * count <= len(chats) or first["role"] not in ("system", "developer"):
        return None
    messages = (first, {"role": "user", "content": "Hello."})
    return Chat(messages=messages, max_tokens=1, options={"tools": tools} if tools else {})


def _task(pools: dict[Purpose, list[Chat]], purpose: Purpose, index: int, size: Size) -> Task:
    """The user's prompts are never cut; only the answers' length gives way."""
    chat = pools[purpose][index % len(pools[purpose])]
    return (chat.model_copy(update={"max_tokens": size.tokens(chat.max_tokens)}),)


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    text = _read(path)
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not re.match(
        r'\s*(\{\s*"|\[\s*[\[{"])', text
    ):
        separator = r"(?m)^---+[ \t]*$" if re.search(r"(?m)^---+[ \t]*$", text) else "\n"
        yield from (("text", part.strip()) for part in re.split(separator, text) if part.strip())
        return
    # JSON and JSON Lines are both a run of JSON values.
    decoder, gap, at, line = json.JSONDecoder(), re.compile(r"\s*"), 0, 1
    while (start := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {line}, is not valid JSON: {error}.") from error
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _read(path: Path) -> str:
    if not path.is_file():
        raise BadInput(
            f"--workload is {', '.join(BUILT_IN)} or a file, and there is no file {path}."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadInput(
            f"{path} is over {size_text(MAX_FILE_BYTES)}. A few hundred requests will do."
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error


def _is_conversation(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and "role" in _lowered(items[0])


def _lowered(entry: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in entry.items()}


def _request(entry: Any, place: str) -> tuple[str, Chat]:
    if not isinstance(entry, dict):
        entry = {"prompt": entry} if isinstance(entry, str) else {"messages": entry}
    entry = _lowered(entry)
    if "prompt" in entry:
        entry.setdefault("messages", [{"role": "user", "content": entry["prompt"]}])
    if isinstance(entry.get("messages"), list):
        entry["messages"] = [_message(message) for message in entry["messages"]]
    try:
        request = _Request.model_validate(entry)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{place}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    messages = entry["messages"]
    # A saved transcript ends with the answer, which is what the model is to write.
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    given = request.model_dump(exclude={"messages"}, exclude_none=True)
    options = {"seed": 0, **{key: given[key] for key in _HONOURED if key in given}}
    tokens = request.max_tokens or request.max_completion_tokens or _DEFAULT_TOKENS
    return request.class_name, Chat(messages=tuple(messages), max_tokens=tokens, options=options)


def is_request(entry: dict[str, Any]) -> bool:
    try:
        _request(entry, "")
    except BadInput:
        return False
    return True


def _message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    message = _lowered(message)
    return {**message, "role": str(message.get("role", "")).strip().lower()}
