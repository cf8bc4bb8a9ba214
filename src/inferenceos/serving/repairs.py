"""Changes clients' prompts, with the user's consent, so that the engine can reuse more of them."""

import contextlib
import json
from collections.abc import Callable, Sequence
from itertools import dropwhile
from typing import Any

from inferenceos.measure.fingerprint import SYSTEM_ROLES
from inferenceos.options import Repair
from inferenceos.serving.client_request import ClientRequest


def repaired(request: ClientRequest, repairs: Sequence[Repair]) -> ClientRequest:
    if not (repairs and request.is_conversation and (fields := request.fields)):
        return request
    for repair in repairs:
        # The engine gives its own reason for refusing a malformed request.
        with contextlib.suppress(TypeError, LookupError, AttributeError):
            fields = {**fields, **_REPAIRS[repair](fields)}
    if fields == request.fields:
        return request
    return ClientRequest(request.method, request.path, json.dumps(fields).encode())


def tool_name(tool: dict[str, Any]) -> str:
    return str(tool.get("function", tool).get("name"))


def _sorted_tools(fields: dict[str, Any]) -> dict[str, Any]:
    return {"tools": sorted(fields["tools"], key=tool_name)}


def _late_system_as_user(fields: dict[str, Any]) -> dict[str, Any]:
    key = "messages" if "messages" in fields else "input"
    items = fields[key]
    late = list(dropwhile(lambda item: item.get("role") in SYSTEM_ROLES, items))
    as_user = [
        {**item, "role": "user"} if item.get("role") in SYSTEM_ROLES else item for item in late
    ]
    return {key: items[: len(items) - len(late)] + as_user}


_REPAIRS: dict[Repair, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "tool-order": _sorted_tools,
    "late-system": _late_system_as_user,
}
