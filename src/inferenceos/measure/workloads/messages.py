"""Converts other APIs' messages and tools to the format of OpenAI's Chat Completions."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from inferenceos.engines.records import Message
from inferenceos.errors import BadInput

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
_KEPT_FIELDS = ("name", "tool_call_id", "reasoning_content")


@lru_cache(maxsize=256)
def field_name(key: str) -> str:
    """Spell a key or a column's heading as the APIs do, so that `Max Tokens` is `max_tokens`."""
    return "_".join(key.lower().replace("-", " ").split())


def fields_of(record: dict[str, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in record.items() if value is not None}


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and not fields_of(item).keys().isdisjoint(("role", "from"))


def chat_messages(items: list[Any], field: str) -> list[Message]:
    messages: list[Message] = []
    for index, item in enumerate(items):
        try:
            fields = fields_of(item) if isinstance(item, dict) else {}
            for message in _messages(fields):
                # The Responses API gives the parts of one answer as items of their own.
                is_part = "type" in fields and message["role"] == "assistant"
                if is_part and messages and messages[-1]["role"] == "assistant":
                    messages.append(_joined(messages.pop(), message))
                else:
                    messages.append(message)
        except BadInput as error:
            raise BadInput(f"{field}.{index}.{error}") from None
    return messages


def _joined(answer: Message, part: Message) -> Message:
    content = _content([b for each in (answer, part) for b in _blocks(each["content"] or None)])
    calls = [*answer.get("tool_calls", ()), *part.get("tool_calls", ())]
    return {**answer, **part, "content": content, **({"tool_calls": calls} if calls else {})}


def _messages(item: dict[str, Any]) -> Iterator[Message]:
    # The Responses API has calls and their results as items of their own, with no role.
    match item:
        case {"type": "function_call"}:
            yield {"role": "assistant", "content": "", "tool_calls": [_tool_call(item)]}
        case {"type": "function_call_output"}:
            yield _tool_result(item.get("call_id"), item.get("output"))
        case {"type": "reasoning", "content": [{"text": str(text)}, *_]}:
            yield {"role": "assistant", "content": "", "reasoning_content": text}
        case {"type": str(kind)} if kind != "message" and not is_message(item):
            return  # Encrypted reasoning and hosted tools' calls never reach a local model.
        case _:
            yield from _turn(item)


def _turn(item: dict[str, Any]) -> Iterator[Message]:
    if not (role := _ROLES.get(str(item.get("role", item.get("from"))).strip().lower())):
        raise BadInput("role: It must be system, developer, user, assistant or tool.")
    content = item.get("content", item.get("value", item.get("text")))
    if isinstance(content, str) and len(item) == 2:  # Most messages have only a role and text.
        yield {"role": role, "content": content}
        return
    blocks = _blocks(content)
    blocks += [{"type": "image", "source": {"data": data}} for data in _list(item, "images")]
    calls = _list(item, "tool_calls") + [each for each in blocks if each.get("type") == "tool_use"]
    # Anthropic puts a tool's result inside the user's turn, and OpenAI in a message before it.
    results = [each for each in blocks if each.get("type") == "tool_result"]
    yield from (_tool_result(each.get("tool_use_id"), each.get("content")) for each in results)
    message = {"role": role, "content": _content(blocks)}
    message |= {key: item[key] for key in _KEPT_FIELDS if key in item}
    if thinking := "".join(str(each.get("thinking", "")) for each in blocks):
        message["reasoning_content"] = thinking
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if message["content"] or not results:
        yield message


def _list(item: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(found := item.get(key, []), list):
        raise BadInput(f"{key}: It must be a list.")
    return found


def _blocks(content: Any) -> list[dict[str, Any]]:
    given = content if isinstance(content, list) else [] if content is None else [content]
    return [each if isinstance(each, dict) else {"text": str(each)} for each in given]


def _content(blocks: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    parts = [part for block in blocks if (part := _part(block))]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(block: dict[str, Any]) -> dict[str, Any] | None:
    match block:
        case {"text": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": text}
        case {"type": "image_url" | "input_audio"}:
            return block
        case {"type": "image", "source": {"data": data} as source}:
            url = f"data:{source.get('media_type', 'image/png')};base64,{data}"
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"url": url}} | {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": {"url": url}}
    return None


def _tool_call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            given = function.get("arguments", function.get("input")) or {}
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return {
                "id": call.get("call_id") or call.get("id") or "",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    raise BadInput("tool_calls: Each call must name its function.")


def _tool_result(call_id: Any, content: Any) -> Message:
    return {"role": "tool", "content": _content(_blocks(content)), "tool_call_id": call_id or ""}


def chat_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Hosted tools, such as web search, have no name and are left out."""
    return [
        tool if "function" in tool else {"type": "function", "function": _function(tool)}
        for tool in tools
        if "function" in tool or "name" in tool
    ]


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    schema = tool.get("input_schema") or tool.get("parameters") or {"type": "object"}
    return {"name": tool["name"], "description": tool.get("description", ""), "parameters": schema}


def chat_tool_choice(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    match choice:
        case {"type": "auto" | "none" as kind}:
            return str(kind)
        case {"type": "any"}:
            return "required"
        case {"name": name}:
            return {"type": "function", "function": {"name": name}}
    return choice
