"""Finds out what a server offers to clients, so that a change of engine loses nothing unseen."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx

from inferenceos.engines import Server
from inferenceos.errors import EngineFailure, TooSlow
from inferenceos.measure.quality.probes import ask_without_thinking

_CHAT = "/v1/chat/completions"
_HELLO = [{"role": "user", "content": "Hi"}]
_SECONDS = 120
_LOGPROB_TOLERANCE = 0.1


def _request(server: Server, method: str, path: str, body: bytes | str | None = None) -> Any:
    headers = {**server.headers, "Content-Type": "application/json"}
    # The server speaks plain HTTP on loopback, and loading certificates would only take time.
    with httpx.Client(headers=headers, timeout=_SECONDS, trust_env=False, verify=False) as client:
        return client.request(method, server.url + path, content=body).raise_for_status().json()


def _post(server: Server, path: str, **fields: object) -> Any:
    """Send a request as the gateway would forward it, and return its answer."""
    fields = {"model": "any", "temperature": 0, **fields}
    return _request(server, "POST", path, server.admit("POST", path, fields) or json.dumps(fields))


def _choices(server: Server, **fields: object) -> Any:
    return _post(server, _CHAT, **{"messages": _HELLO, "max_tokens": 1, **fields})["choices"]


def _route(path: str, **fields: object) -> Callable[[Server], object]:
    return lambda server: _post(server, path, **fields)


def _takes(modality: str) -> Callable[[Server], object]:
    return lambda server: _request(server, "GET", "/props")["modalities"][modality]


def _follows_a_schema(server: Server) -> bool:
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["qz"]}}}
    (choice,) = _choices(server, max_tokens=12, response_format=wanted)
    return "qz" in choice["message"]["content"]


def _has_true_logprobs(server: Server) -> bool:
    """The top token's probability must not depend on how many others are listed."""
    alone, listed = (
        _choices(server, logprobs=True, top_logprobs=count, cache_prompt=False)[0]["logprobs"]
        for count in (1, 20)
    )
    difference = alone["content"][0]["logprob"] - listed["content"][0]["logprob"]
    return bool(abs(difference) < _LOGPROB_TOLERANCE)


def _notices_whitespace(server: Server) -> bool:
    """A prompt that differs from the cached one only in an indent must be read again from there."""
    rest = " ".join(map(str, range(12)))
    for indent in ("", "    "):
        reply = server.chat(ask_without_thinking(f"if x:\n{indent}y = 1\nz = {rest}", 1))
    return reply.prompt_tokens - reply.cached_tokens > 12


def _hides_stop_strings(server: Server) -> bool:
    """A stream must not show the first tokens of the stop string that ends it."""
    question = "Count from one to nine."
    whole = server.chat(ask_without_thinking(question, 6)).text
    if not (stop := whole[len(whole) // 4 :]):
        return True
    shown = server.chat(ask_without_thinking(question, 6, stop=[stop])).text
    if not whole.startswith(shown):
        return True  # The model gave another answer this time, so there is no leak to look for.
    shows_part_of_stop_string = whole.index(stop) < len(shown) < len(whole)
    return not shows_part_of_stop_string


class Feature(NamedTuple):
    probe: Callable[[Server], object]
    is_essential: bool = True
    """Whether common clients depend on it. Losing such a feature needs the user's consent."""


FEATURES = {
    "text completions": Feature(_route("/v1/completions", prompt="Hi", max_tokens=1)),
    "the Responses API": Feature(_route("/v1/responses", input="Hi", max_output_tokens=1)),
    "the Messages API": Feature(_route("/v1/messages", messages=_HELLO, max_tokens=1)),
    "the Messages API's token count": Feature(_route("/v1/messages/count_tokens", messages=_HELLO)),
    "embeddings": Feature(_route("/v1/embeddings", input="Hi")),
    "reranking": Feature(_route("/v1/rerank", query="Hi", documents=["Hi"])),
    "infill": Feature(_route("/infill", input_prefix="a", input_suffix="b", n_predict=1)),
    "images": Feature(_takes("vision")),
    "audio": Feature(_takes("audio")),
    "JSON schemas": Feature(_follows_a_schema),
    "correct log probabilities": Feature(_has_true_logprobs),
    "reporting that an answer was cut short": Feature(
        lambda server: _choices(server)[0]["finish_reason"] == "length"
    ),
    "noticing changed whitespace in a cached prompt": Feature(_notices_whitespace),
    "keeping stop strings out of a stream": Feature(_hides_stop_strings),
    "several choices for one request (n)": Feature(
        lambda server: len(_choices(server, n=2)) == 2, is_essential=False
    ),
    "the /input_tokens routes": Feature(
        _route(f"{_CHAT}/input_tokens", messages=_HELLO), is_essential=False
    ),
    "/responses without /v1": Feature(
        _route("/responses", input="Hi", max_output_tokens=1), is_essential=False
    ),
    "several requests at once (they queue, unless you tune with --concurrency)": Feature(
        lambda server: (server.loaded.slots or 1) > 1, is_essential=False
    ),
}


def features_of(server: Server) -> list[str]:
    """Raise EngineFailure if the engine dies or hangs, since the list would then be incomplete."""
    found = []
    for name, feature in FEATURES.items():
        try:
            found += [name] if feature.probe(server) else []
        except (httpx.TimeoutException, TooSlow) as error:
            raise TooSlow(f"The engine hung when it was asked for {name}.") from error
        except (httpx.HTTPError, EngineFailure, ValueError, LookupError, TypeError):
            server.check_alive()
    return found
