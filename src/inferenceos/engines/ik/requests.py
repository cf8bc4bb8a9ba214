"""Rewrites the requests that llama.cpp takes and ik_llama.cpp would refuse or misread."""

from collections.abc import Mapping
from typing import Any

from inferenceos.engines.llamacpp.requests import with_typed_items
from inferenceos.engines.records import without_billing_stamp


def rewritten(path: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    changed = dict(with_typed_items(path, fields))
    if limit := fields.get("max_completion_tokens"):  # It knows only the older name.
        changed["max_tokens"] = limit
    if path.endswith("/messages") and "system" in fields:
        changed["system"] = _without_stamp(fields["system"])
    if path.endswith("/responses"):
        if isinstance(items := changed.get("input"), list):
            changed["input"] = list(map(_with_output_text, items))
        if isinstance(tools := fields.get("tools"), list):
            changed["tools"] = [tool for tool in tools if not _is_skipped(tool)]
    return changed


def _without_stamp(system: Any) -> Any:
    match system:
        case str(text):
            return without_billing_stamp(text)
        case [{"text": str(text)} as first, *rest]:
            return [{**first, "text": without_billing_stamp(text)}, *rest]
    return system


def _with_output_text(item: Any) -> Any:
    """It takes an assistant's text only in blocks of this one type."""
    match item:
        case {"role": "assistant", "content": str(text)}:
            return {**item, "content": [{"type": "output_text", "text": text}]}
        case {"role": "assistant", "content": list(blocks)}:
            return {**item, "content": list(map(_with_output_text, blocks))}
        case {"type": "input_text"}:
            return {**item, "type": "output_text"}
    return item


def _is_skipped(tool: Any) -> bool:
    """llama.cpp skips a provider's own tools, such as the web search that Codex always lists."""
    return isinstance(tool, dict) and tool.get("type") != "function"
