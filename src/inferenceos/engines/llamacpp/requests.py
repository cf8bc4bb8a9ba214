"""Rewrites the requests that OpenAI's API takes and llama-server would refuse."""

from collections.abc import Mapping
from typing import Any


def with_typed_items(path: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The Responses API lets a message omit its type. Return `fields` itself if none does."""
    items = fields.get("input")
    if "/responses" not in path or not isinstance(items, list) or not any(map(_is_untyped, items)):
        return fields
    typed = [{**item, "type": "message"} if _is_untyped(item) else item for item in items]
    return {**fields, "input": typed}


def _is_untyped(item: Any) -> bool:
    return isinstance(item, dict) and item.get("role") == "assistant" and "type" not in item
