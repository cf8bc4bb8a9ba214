"""A running llama-server."""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import httpx

from inferenceos.engines.llamacpp.log import cause_of_failure, parse_load_log
from inferenceos.engines.process import LOOPBACK, Child
from inferenceos.engines.protocol import Chat, Loaded, Reply, Timeouts
from inferenceos.errors import EngineFailure, Refused

_POLL_SECONDS = 0.02
_TOP_TOKENS = 20
# Builds fail, or report nothing, when the one token is only part of a character. This changes the
# token, and not the probabilities, which are taken before sampling.
_WHOLE_CHARACTER = {"logit_bias": [["a", 1000]]}
# The engine writes its log from another thread, a moment behind its answers.
_LOG_CAUGHT_UP = "model loaded"


class LlamaServer:
    def __init__(self, child: Child, port: int, key: str, timeouts: Timeouts) -> None:
        self._child = child
        self._timeouts = timeouts
        self.url = f"http://{LOOPBACK}:{port}"
        self.process = child.process
        self.loaded = Loaded()
        self.load_seconds = 0.0
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=timeouts.stall_seconds,
            # Some builds drop a connection after a stream without saying so.
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,  # No prompt may go through a proxy.
            verify=False,  # Plain HTTP on loopback; loading certificates would only cost time.
        )

    def close(self) -> None:
        self._http.close()

    def wait_until_ready(self) -> None:
        started = time.perf_counter()
        while not (properties := self._peek("/props")):
            self.check_alive(_POLL_SECONDS)
            if time.perf_counter() - started > self._timeouts.load_seconds:
                raise EngineFailure(
                    f"The engine hung: not ready in {self._timeouts.load_seconds:.0f} s."
                )
        self.load_seconds = time.perf_counter() - started
        slots = self._peek("/slots")
        for _ in range(25):
            if _LOG_CAUGHT_UP in self._child.output:
                break
            time.sleep(_POLL_SECONDS)
        self.loaded = parse_load_log(self._child.output).model_copy(
            update={
                "context": properties.get("default_generation_settings", {}).get("n_ctx"),
                "slots": properties.get("total_slots"),
                "speculating": slots[0].get("speculative") if slots else None,
            }
        )

    def _peek(self, path: str) -> Any:
        with contextlib.suppress(httpx.HTTPError, ValueError):
            return self._http.get(path, timeout=2).raise_for_status().json()
        return None

    def check_alive(self, wait_seconds: float = 0) -> None:
        if (status := self._child.wait(wait_seconds)) is not None:
            cause = cause_of_failure(self._child.output)
            raise EngineFailure(f"The engine exited with status {status}: {cause}")

    def stop(self) -> bool:
        return self._child.stop()

    def chat(self, request: Chat, limit_seconds: float | None = None) -> Reply:
        body = {**_chat_body(request), "max_tokens": request.max_tokens, "stream": True}
        timeout = limit_seconds or self._timeouts.stall_seconds
        arrivals = []
        with self._failures(timeout):
            started = time.perf_counter()
            with self._http.stream("POST", "/v1/chat/completions", json=body, timeout=timeout) as r:
                _check_status(r)
                # Only the clock runs here; parsing would take CPU time from the engine.
                for line in r.iter_lines():
                    arrivals.append((time.perf_counter() - started, line))
                    if arrivals[-1][0] > (limit_seconds or math.inf):
                        raise httpx.ReadTimeout("too slow")
            return _reply([(at, json.loads(ln[6:])) for at, ln in arrivals if ln[:7] == "data: {"])

    def prompt_tokens(self, request: Chat) -> list[int]:
        with self._failures():
            prompt = self._post("/apply-template", **_chat_body(request))["prompt"]
            return list(self._post("/tokenize", content=prompt, add_special=True)["tokens"])

    def tokenize(self, text: str) -> list[int]:
        with self._failures():
            return list(self._post("/tokenize", content=text)["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        with self._failures():
            return str(self._post("/detokenize", tokens=tokens)["content"])

    def generate(self, tokens: Sequence[int], count: int) -> list[int]:
        with self._failures():
            return list(self._complete(tokens, count, return_tokens=True)["tokens"])

    def next_token(self, tokens: Sequence[int]) -> tuple[dict[int, float], bool]:
        with self._failures():
            answer = {}
            with contextlib.suppress(Refused):
                answer = self._complete(tokens, 1, n_probs=_TOP_TOKENS)
            if not answer.get("completion_probabilities"):
                answer = self._complete(tokens, 1, n_probs=_TOP_TOKENS, **_WHOLE_CHARACTER)
            top = {
                entry["id"]: math.exp(entry["logprob"])
                for entry in answer["completion_probabilities"][0]["top_logprobs"]
                if entry["logprob"] is not None  # How the engine writes NaN.
            }
            return top, answer.get("stop_type") == "eos"

    def read_seconds(self, tokens: Sequence[int]) -> float:
        with self._failures():
            timings = self._complete(tokens, 1, **_WHOLE_CHARACTER)["timings"]
            return float(timings["prompt_ms"]) / 1000

    def _complete(self, tokens: Sequence[int], count: int, **options: object) -> Any:
        greedy = {"temperature": 0, "cache_prompt": True}
        return self._post("/completion", prompt=tokens, n_predict=count, **greedy, **options)

    def _post(self, path: str, **body: object) -> Any:
        response = self._http.post(path, json=body)
        _check_status(response)
        return response.json()

    @contextlib.contextmanager
    def _failures(self, timeout: float | None = None) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException as error:
            seconds = timeout or self._timeouts.stall_seconds
            raise EngineFailure(
                f"Too slow, or hung: no whole answer in {seconds:.1f} s."
            ) from error
        except (httpx.HTTPError, ValueError, LookupError) as error:
            self.check_alive(1)
            raise EngineFailure(f"The engine's answer was cut or malformed: {error!r}") from error


def _chat_body(request: Chat) -> dict[str, Any]:
    return {**request.options, "messages": request.messages}


def _check_status(response: httpx.Response) -> None:
    if response.is_error:
        response.read()
        raise Refused(f"The engine refused a request: {response.text[:300]}")


def _reply(events: list[tuple[float, Any]]) -> Reply:
    if error := next((event["error"] for _, event in events if "error" in event), None):
        raise Refused(f"The engine gave up on a request: {str(error)[:300]}")
    text, calls, times = [], [], []
    for at, event in events:
        delta = event["choices"][0]["delta"] if event.get("choices") else {}
        piece = (delta.get("reasoning_content") or "") + (delta.get("content") or "")
        functions = [call.get("function", {}) for call in delta.get("tool_calls") or ()]
        text.append(piece)
        calls += [
            function.get("name", "") + function.get("arguments", "") for function in functions
        ]
        if piece or functions:
            times.append(at)
    ended, last = events[-1]
    timings = last["timings"]
    return Reply(
        text="".join(text),
        tool_calls="".join(calls),
        prompt_tokens=timings["prompt_n"] + timings.get("cache_n", 0),
        cached_tokens=timings.get("cache_n", 0),
        tokens=timings["predicted_n"],
        # A reply with no visible text still had a first token: the stream opened with it.
        first_token_seconds=times[0] if times else events[0][0],
        seconds=ended,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
