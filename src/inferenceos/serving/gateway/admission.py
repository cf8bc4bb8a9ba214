"""Admits requests to the engine in order of arrival, when its context has room for them.

Where slots share one context, llama-server fails every running request once that is full.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from dataclasses import dataclass

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded, Server
from inferenceos.engines.protocol import token_count
from inferenceos.engines.records import MAX_TEMPLATE_TOKENS
from inferenceos.errors import EngineFailure, Refused
from inferenceos.serving.client_request import ClientRequest
from inferenceos.serving.traffic import Traffic

# A held request checks this often whether the engine is back.
HELD_SECONDS = 0.02
# These cover start tokens, and differences in how the engine converts a request to a chat.
_SPARE_TOKENS = 16
# Counting costs a call to the engine for each prompt, so larger batches use the bound in bytes.
_MOST_PROMPTS_COUNTED = 16
# An answer that can be retried is assumed to take at most an eighth of the context.
_ANSWER_CONTEXT_DIVISOR = 8
# Before its first write, the engine checks for a disconnected client only once a second.
_CANCEL_SECONDS = 1.2


@dataclass(eq=False)
class Claim:
    """One request's reservation of tokens in the context."""

    request: ClientRequest
    alone: bool = False
    is_counted: bool = False
    prompt_tokens: int | None = None
    has_shared: bool = False
    """Whether another request has shared the context with this one, and so may have filled it."""
    disconnected_early: bool = False
    """Whether the client disconnected before the answer began. The engine notices that late."""

    def tokens(self, context: int, longest_answer: int) -> int:
        request = self.request
        if not request.is_plain_text:
            return context
        # No token is shorter than a byte.
        bound = (len(request.body) + MAX_TEMPLATE_TOKENS) * request.prompt_count
        limit = longest_answer if request.answer_limit is None else request.answer_limit
        answers = min(limit, longest_answer) * request.prompt_count
        return request.choices * ((self.prompt_tokens or bound) + answers)


class Admission:
    def __init__(
        self, traffic: Traffic, most_at_once: int, workers: Executor, dialogue: Dialogue
    ) -> None:
        self._traffic, self._most_at_once = traffic, most_at_once
        self._workers, self._dialogue = workers, dialogue
        self._queue_lock, self._claim_released = asyncio.Lock(), asyncio.Event()
        self._running: set[Claim] = set()
        self._has_reported_waiting = False

    async def open_engine(self) -> Server:
        while not self._traffic.refusal:
            if server := self._traffic.server:
                return server
            await asyncio.sleep(HELD_SECONDS)
        raise Refused(self._traffic.refusal, 503)

    @contextlib.asynccontextmanager
    async def turn(self, claim: Claim) -> AsyncIterator[Server]:
        request, suspects = claim.request, self._traffic.suspects
        if not suspects.must_run_alone(request) and not request.model_route:
            server = await self.open_engine()
            if not suspects.must_run_alone(request):  # The wait may have made it a suspect.
                yield server
                return
        async with self._queue_lock:  # The lock wakes its waiters in order.
            server = await self._wait_for_room(claim)
            self._running.add(claim)
        if len(self._running) > 1 and _shared_context(server.loaded):
            for each in self._running:
                each.has_shared = True
        try:
            yield server
        finally:
            if claim.disconnected_early and _shared_context(server.loaded):
                asyncio.get_running_loop().call_later(_CANCEL_SECONDS, self._release, claim)
            else:
                self._release(claim)

    def _release(self, claim: Claim) -> None:
        self._running.remove(claim)
        self._claim_released.set()

    async def _wait_for_room(self, claim: Claim) -> Server:
        while True:
            server = await self.open_engine()
            claim.alone |= self._traffic.suspects.must_run_alone(claim.request)
            if not self._running:
                return server
            claims, context = [claim, *self._running], _shared_context(server.loaded)
            if len(claims) <= self._most_at_once and not any(each.alone for each in claims):
                if not context or _fit_together(claims, context):
                    return server
                if uncounted := next((each for each in claims if not each.is_counted), None):
                    uncounted.prompt_tokens = await asyncio.get_running_loop().run_in_executor(
                        self._workers, _count_prompt_tokens, server, uncounted.request
                    )
                    uncounted.is_counted = True
                    continue
                self._report_waiting(server.loaded)
            self._claim_released.clear()
            await self._claim_released.wait()

    def _report_waiting(self, loaded: Loaded) -> None:
        if not self._has_reported_waiting and len(self._running) < (loaded.slots or 0):
            self._has_reported_waiting = True
            self._dialogue.say(
                f"A request waited for others, because the engine's {loaded.slots} slots share one "
                f"context of {loaded.context:,} tokens. Add `-- -np N` to give each of N slots a "
                "context of its own."
            )


def _shared_context(loaded: Loaded) -> int | None:
    return loaded.context if loaded.unified_cache and loaded.slots != 1 else None


def _fit_together(claims: list[Claim], context: int) -> bool:
    # Few answers reach their limit, and one that is not streamed can be retried unnoticed.
    can_be_sent_again = not any(each.request.streams for each in claims)
    longest_answer = context // _ANSWER_CONTEXT_DIVISOR if can_be_sent_again else context
    return sum(each.tokens(context, longest_answer) for each in claims) <= context


def _count_prompt_tokens(server: Server, request: ClientRequest) -> int | None:
    if request.is_plain_text and request.prompt_count <= _MOST_PROMPTS_COUNTED:
        # The HTTP client raises RuntimeError once a lost engine has been closed.
        with contextlib.suppress(EngineFailure, RuntimeError):
            counts = (token_count(server, prompt) for prompt in request.prompts)
            return sum(count + _SPARE_TOKENS for count in counts) or None
    return None
