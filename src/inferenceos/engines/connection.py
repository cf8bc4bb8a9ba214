"""An HTTP connection to an engine, which can report any failure as an EngineFailure."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import httpx

from inferenceos import clock
from inferenceos.errors import EngineFailure, PromptTooLong, Refused, TooSlow
from inferenceos.options import Timeouts

USER_AGENT = "inferenceos"
_POLL_SECONDS, _PEEK_SECONDS = 0.02, 2

# A request with one of these fields holds the user's text, which an error message could quote.
_TEXT_FIELDS = {"messages", "prompt", "content", "input", "tokens"}
_CAUSES = {
    r"context size": "the context was full",
    r"out of memory": "it ran out of memory",
    r"not support|requires --jinja": "it asks for something that the model or engine lacks",
    r"template|jinja": "the chat template rejected it",
    r"pars(e|ing)|expected .* format": "the request or the answer could not be parsed",
    r"api key": "the key is wrong",
}


class Connection:
    def __init__(
        self,
        url: str,
        key: str | None,
        stall_seconds: float,
        check_alive: Callable[[float], None] = time.sleep,
    ) -> None:
        """`check_alive(seconds)` waits that long for the engine to exit, and raises if it has."""
        self.url = url
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._stall_seconds = stall_seconds
        self._check_alive = check_alive
        self._client = httpx.Client(
            base_url=url,
            headers={**self.headers, "User-Agent": USER_AGENT},
            timeout=stall_seconds,
            # Some builds silently close a connection after a stream, so none is reused.
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,  # No prompt may go through a proxy.
            verify=url.startswith("https"),  # Loading certificates takes time.
        )

    def close(self) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        return _checked(self._client.get(path, timeout=_PEEK_SECONDS)).json()

    def get_text(self, path: str) -> str:
        return _checked(self._client.get(path)).text

    def peek(self, path: str) -> Any:
        """Return the JSON at this path, or None if the request fails or takes too long."""
        with contextlib.suppress(httpx.HTTPError, ValueError, Refused):
            return self.get(path)
        return None

    def wait_for(self, path: str, timeouts: Timeouts) -> Any:
        seconds = timeouts.load_seconds
        deadline = time.monotonic() + seconds
        while not (answer := self.peek(path)):
            self._check_alive(_POLL_SECONDS)
            if timeouts.cancel and timeouts.cancel.is_set():
                raise EngineFailure("The load was cancelled.")
            if time.monotonic() > deadline:
                raise EngineFailure(f"The engine hung: not ready in {seconds:.0f} s.")
        return answer

    def post(self, path: str, limit_seconds: float | None = None, /, **body: object) -> Any:
        timeout = limit_seconds or self._stall_seconds
        return _checked(self._client.post(path, json=body, timeout=timeout), body).json()

    def stream(
        self, path: str, body: Mapping[str, object], limit_seconds: float | None, until: str = "\n"
    ) -> list[tuple[float, str]]:
        """Return each line of the response with its arrival time, in seconds since the request.

        A line that contains `until` is the last that is read.
        """
        timeout, arrivals = limit_seconds or self._stall_seconds, []
        started = clock.now()
        with self._client.stream("POST", path, json=body, timeout=timeout) as response:
            # Lines are parsed later, because parsing now would take CPU time from the engine.
            for line in _checked(response, body).iter_lines():
                arrivals.append((clock.now() - started, line))
                if arrivals[-1][0] > (limit_seconds or math.inf):
                    raise httpx.ReadTimeout("too slow")
                if until in line:
                    break
        return arrivals

    @contextlib.contextmanager
    def failures(self, limit_seconds: float | None = None) -> Iterator[None]:
        """Convert timeouts, HTTP errors and malformed answers in the block to EngineFailure."""
        try:
            yield
        except httpx.TimeoutException as error:
            seconds = limit_seconds or self._stall_seconds
            raise TooSlow(f"Too slow, or hung: no whole answer in {seconds:.1f} s.") from error
        except (httpx.HTTPError, ValueError, LookupError) as error:
            self._check_alive(1)
            # The error's own text can hold a request, an answer or a key.
            kind = type(error).__name__
            raise EngineFailure(f"The engine's answer was cut or malformed ({kind}).") from None


def _checked(response: httpx.Response, body: Mapping[str, object] | None = None) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    message = response.text
    with contextlib.suppress(ValueError, LookupError, TypeError):
        message = response.json()["error"]
        message = message if isinstance(message, str) else message["message"]
    if _TEXT_FIELDS & (body or {}).keys():
        raise refusal(message, response.status_code)
    raise Refused(f"The server refused: {str(message)[:300]}", response.status_code)


def refusal(message: object, status: int | None = None) -> Refused:
    """Build an error in our own words, since the engine's can quote the prompt or the answer."""
    if re.search(r"exceeds the (available )?context", str(message)):
        return PromptTooLong("The engine refused a prompt that is longer than its context.", status)
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, str(message), re.I))
    unknown = f"status {status or 'unknown'}; its message is left out, as it may quote the request"
    return Refused(f"The engine turned a request down ({next(causes, unknown)}).", status)
