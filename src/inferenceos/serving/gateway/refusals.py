"""Error responses that come from the gateway and not from the engine."""

from aiohttp import web

_KINDS = {401: "authentication_error", 503: "unavailable_error"}
_TIMED_OUT = 408


def error_body(message: str, status: int) -> dict[str, object]:
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "code": status}}


def refusal(request: web.BaseRequest, message: str, status: int) -> web.Response:
    headers = cors_headers(request)
    if status < 500 and status != _TIMED_OUT:
        headers["X-Should-Retry"] = "false"  # The openai and anthropic clients obey it.
    return web.json_response(error_body(message, status), status=status, headers=headers)


def cors_headers(request: web.BaseRequest) -> dict[str, str]:
    """Echo the origin, as the engines do. A browser blocks a response without this header."""
    origin = request.headers.get("Origin", "*")
    return {
        "Access-Control-Allow-Origin": origin if origin.isascii() and origin.isprintable() else "*",
        "Vary": "Origin",
    }
