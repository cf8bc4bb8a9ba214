"""Extracts the prompts from a request in any supported API."""

import json
from collections.abc import Iterator
from typing import Any

from inferenceos.engines import Chat, Message
from inferenceos.engines.records import Prompt, without_billing_stamp

_TEMPLATE_OPTIONS = ("chat_template_kwargs", "reasoning_effort", "response_format", "tool_choice")


def prompts_in(route: str, fields: dict[str, Any] | None) -> list[Prompt]:
    """Return the prompts, or an empty list for an unknown shape, which the engine will check."""
    try:
        # A lone surrogate cannot be encoded as UTF-8, and Ollama ignores the case of field names.
        given = json.loads(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
        return _prompts(route, {name.casefold(): given[name] for name in given})
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError):
        return []


def is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, int) for each in value)


def _prompts(route: str, fields: dict[str, Any]) -> list[Prompt]:
    if route in ("messages", "responses"):
        return [_as_chat(fields)]
    if "messages" in fields:
        options = {name: fields[name] for name in ("tools", *_TEMPLATE_OPTIONS) if fields.get(name)}
        return [Chat(messages=fields["messages"], max_tokens=1, options=options)]
    if route.startswith("rerank"):
        return [f"{fields['query']} {text}" for text in fields.get("documents") or fields["texts"]]
    if route == "infill":
        return []  # The engine chooses how much of the surrounding files to read.
    given = fields.get("prompt") or fields.get("input") or fields["content"]
    batch = [given] if isinstance(given, str) or is_token_list(given) else given
    return [each if is_token_list(each) else each + (fields.get("suffix") or "") for each in batch]


def _as_chat(fields: dict[str, Any]) -> Chat:
    """Turn a request of Anthropic's Messages API or OpenAI's Responses API into a chat."""
    items = fields.get("messages") or fields["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if system := fields.get("system") or fields.get("instructions"):
        items = [{"role": "system", "content": _system_text(system)}, *items]
    messages = tuple(message for item in items for message in _messages(item))
    tools = [_tool(tool) for tool in fields.get("tools") or () if "name" in tool]
    options = {"tools": tools, "chat_template_kwargs": fields.get("chat_template_kwargs")}
    return Chat(messages=messages, max_tokens=1, options={k: v for k, v in options.items() if v})


def _system_text(system: Any) -> str:
    texts = [system] if isinstance(system, str) else [block.get("text", "") for block in system]
    return "".join(map(without_billing_stamp, texts))


def _messages(item: dict[str, Any]) -> Iterator[Message]:
    # Tool calls and results are content blocks in Messages, but top-level items in Responses.
    content: Any = item.get("content") if "role" in item else [item]
    blocks: list[Any] = (
        [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    )
    parts, calls, thoughts = [], [], []
    for block in blocks:
        kind, id_ = block.get("type"), block.get("call_id") or block.get("id", "")
        if kind in ("tool_result", "function_call_output"):
            result = _text(block.get("content") or block.get("output"))
            yield {"role": "tool", "tool_call_id": block.get("tool_use_id", id_), "content": result}
        elif kind in ("tool_use", "function_call"):
            arguments = block.get("arguments") or json.dumps(block.get("input", {}))
            function = {"name": block["name"], "arguments": arguments}
            calls.append({"id": id_, "type": "function", "function": function})
        elif kind in ("thinking", "reasoning"):
            thoughts.append(_text(block.get("thinking") or block.get("content")))
        elif kind in ("image", "input_image"):
            url = block.get("image_url") or f"data:;base64,{block['source'].get('data', '')}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        else:
            parts.append({"type": "text", "text": block.get("text", "")})
    if parts or calls or thoughts:
        has_images = any("image_url" in part for part in parts)
        yield {
            "role": item.get("role", "assistant"),
            "content": parts if has_images else _text(parts),
            **({"tool_calls": calls} if calls else {}),
            **({"reasoning_content": "".join(thoughts)} if thoughts else {}),
        }


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.get("text", "") for block in content or ())


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {
        "name": tool["name"],
        "description": tool.get("description") or "",
        "parameters": tool.get("parameters") or tool.get("input_schema") or {},
    }
    return {"type": "function", "function": function}
