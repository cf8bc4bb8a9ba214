"""Loads setups and times them. Every trial goes through here."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Protocol

import psutil

from inferenceos import clock
from inferenceos.cards import check_effect, launch_for
from inferenceos.cards.draft_policy import kind_of
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Chat, Endpoint, Estimate, Reply, Server, build_for
from inferenceos.errors import BadInput, EngineFailure
from inferenceos.machine.gpu_readings import PowerMeter
from inferenceos.machine.readings import sampling
from inferenceos.machine.usage import peak_memory_bytes, process_tree
from inferenceos.measure.loads import Load, Loader
from inferenceos.measure.parallel import concurrently
from inferenceos.measure.plan import Plan
from inferenceos.measure.stress import stress
from inferenceos.measure.trial import Transcript, Trial, check_cache
from inferenceos.measure.validity import NoiseCheck, Spoiled, is_impossible
from inferenceos.measure.workloads.documents import document
from inferenceos.measure.workloads.workload import Task, ask, continues, longest_turn, primers_of
from inferenceos.models import Model
from inferenceos.options import Timeouts
from inferenceos.setup import Setup

_IDLE_POLL_SECONDS, _IDLE_POLLS = 0.025, 16
_CURVE_START_DEPTH = 128  # Tokens in the KV cache before the first batch is timed.
# Batches up to this size are cheap and matter most, so each is timed three times.
_REPEATED_BATCH = 8


class Journal(Protocol):
    """Stores each result as soon as it exists, so that an interruption loses none."""

    def add_trial(self, trial: Trial) -> None: ...

    def recall(self, key: str) -> str | None: ...

    def remember(self, key: str, text: str) -> None: ...


Gateway = Callable[[Server, Setup, Build, Timeouts], contextlib.AbstractContextManager[Endpoint]]
"""Serves an engine as `inferenceos start` would. A draft policy is timed through it."""


@dataclass
class TrialRunner:
    model: Model
    context: int
    builds: Sequence[Build]
    timeouts: Timeouts
    noise_check: NoiseCheck
    journal: Journal
    dialogue: Dialogue
    start: Setup | None = None
    """The user's starting setup.

    A trial fails if the engine ignores one of our changes. It does not fail if the engine ignores a
    value from this setup, since that is how the user's setup already runs.
    """
    gateway: Gateway | None = None
    loader: Loader = field(default_factory=Loader)
    retries: int = 0
    timed_seconds: float = 0.0
    timed_cpu_seconds: float = 0.0
    """The CPU time that this process used while requests were being timed."""

    @property
    def loads(self) -> int:
        return self.loader.loads

    @contextlib.contextmanager
    def load(self, setup: Setup, model: Model | None = None) -> Iterator[Server]:
        """Load a setup for work outside a trial. The engine may have been used before."""
        with self._load(setup, model or self.model, None, fresh=False) as load:
            yield load.server

    @contextlib.contextmanager
    def _load(
        self, setup: Setup, model: Model, limit_seconds: float | None, fresh: bool
    ) -> Iterator[Load]:
        build, max_seconds = build_for(setup, self.builds), self.timeouts.load_seconds
        launch = launch_for(setup, build, model, self.context)
        timeouts = self.timeouts._replace(
            load_seconds=min(limit_seconds or max_seconds, max_seconds)
        )
        with self.loader.load(build, launch, timeouts, fresh) as load:
            check_effect(setup, model, load.server.loaded, trusted=self.start)
            yield load

    def estimate(self, setup: Setup) -> Estimate | None:
        build = build_for(setup, self.builds)
        estimate = build.estimate(launch_for(setup, build, self.model, self.context))
        self.journal.add_trial(Trial(setup=setup, purpose="estimate", estimate=estimate))
        return estimate

    def try_trial(self, setup: Setup, plan: Plan) -> Trial:
        """Run one trial. A crash or a hang is recorded in the trial, and is not raised."""
        started = clock.now()
        try:
            return self.run_together([setup], plan)[0]
        except EngineFailure as error:
            seconds = clock.now() - started
            failed = Trial(
                setup=setup,
                purpose=plan.purpose,
                plan=plan.digest,
                failure=str(error),
                seconds=seconds,
            )
            self.journal.add_trial(failed)
            return failed

    def run_together(self, setups: Sequence[Setup], plan: Plan) -> list[Trial]:
        """Load the setups together and alternate their requests. Repeat spoiled trials."""
        attempts = self.noise_check.rules.max_retries + 1
        for attempt in range(attempts):
            self.retries += bool(attempt)
            trials = self._run(setups, plan, fresh=bool(attempt) or not plan.may_reuse_load)
            for trial in trials:
                self.journal.add_trial(trial)
            if not (objection := trials[0].spoiled):
                return trials
            self.dialogue.say(f"A trial was spoiled: {objection}.")
        raise Spoiled(f"{attempts} trials in a row were spoiled: {objection}.")

    def _run(self, setups: Sequence[Setup], plan: Plan, fresh: bool) -> list[Trial]:
        started, meters = clock.now(), [PowerMeter() for _ in setups]
        with contextlib.ExitStack() as stack:
            loads = [
                stack.enter_context(self._load(setup, self.model, plan.load_limit, fresh))
                for setup in setups
            ]
            servers = [load.server for load in loads]
            # An engine that was already running took no time to load here. Add its load time, since
            # later trials are planned from this one's time.
            started -= sum(load.server.load_seconds for load in loads if load.was_already_running)
            endpoints = list(map(stack.enter_context, map(self.endpoint, servers, setups)))
            for endpoint in endpoints if plan.warms_up else ():
                _warm_up(endpoint, plan)
            self._check_fit(servers[0], plan)
            with sampling(
                [each for server in servers for each in process_tree(server.process)]
            ) as readings:
                timing_started, cpu_started = clock.now(), time.process_time()
                replies = self._take_turns(servers, endpoints, meters, plan)
                self.timed_seconds += clock.now() - timing_started
                self.timed_cpu_seconds += time.process_time() - cpu_started
                curves = [batch_curve(server, plan.batch_sizes) for server in servers]
            spoiled = self.noise_check.objection(readings)
            sample = document("sample", 4000)
            stressed = (
                stress(servers[0], loads[0].free_before)
                if plan.stress and servers[0].loaded.device_bytes
                else None
            )
            return [
                Trial(
                    setup=setup,
                    purpose=plan.purpose,
                    plan=plan.digest,
                    spoiled=spoiled,
                    loaded=server.loaded,
                    cache_check=check_cache(self.model, server.loaded),
                    load_seconds=server.load_seconds,
                    seconds=(clock.now() - started) / len(setups),
                    replies={name: tuple(each) for name, each in own_replies.items()},
                    batch_seconds=curve,
                    peak_memory_bytes=peak_memory_bytes(server.process),
                    readings=tuple(readings),
                    watts=meter.watts,
                    stress=stressed,
                    characters_per_token=len(sample) / len(server.tokenize(sample)),
                    transcripts=tuple(_transcripts(server, plan, own_replies))
                    if plan.transcribe
                    else (),
                )
                for setup, server, own_replies, curve, meter in zip(
                    setups, servers, replies, curves, meters, strict=True
                )
            ]

    def endpoint(self, server: Server, setup: Setup) -> contextlib.AbstractContextManager[Endpoint]:
        """Return where to send requests so that they are handled as `inferenceos start` does."""
        if self.gateway and setup.get("draft_policy"):
            return self.gateway(server, setup, build_for(setup, self.builds), self.timeouts)
        return contextlib.nullcontext(server)

    def _take_turns(
        self,
        servers: Sequence[Server],
        endpoints: Sequence[Endpoint],
        meters: Sequence[PowerMeter],
        plan: Plan,
    ) -> list[dict[str, list[Reply]]]:
        """Send each round to one server at a time, and reverse their order after every round."""
        replies: list[dict[str, list[Reply]]] = [{} for _ in servers]
        order = list(zip(servers, endpoints, replies, meters, strict=True))
        for name, rounds in plan.rounds.items():
            for endpoint in endpoints if name in plan.primers else ():
                endpoint.chat(plan.primers[name])
            for tasks in rounds:
                for server, endpoint, own_replies, meter in order:
                    primed = self._prime(server, endpoint, tasks)
                    with meter.watching():
                        sent = self._send(server, endpoint, tasks, plan.limits.get(name), primed)
                    own_replies.setdefault(name, []).extend(sent)
                    if len(servers) > 1:
                        _wait_until_idle(server.process)
                order.reverse()
        return replies

    def _prime(
        self, server: Server, endpoint: Endpoint, tasks: Sequence[Task]
    ) -> list[tuple[Chat, Reply]]:
        """Concurrent tasks are primed together, so that each gets a slot of its own."""

        def prime(task: Task) -> list[tuple[Chat, Reply]]:
            return [(primer, endpoint.chat(primer)) for primer in primers_of(task)]

        if not any(map(primers_of, tasks)):
            return []
        groups = _groups_that_fit(server, tasks, self.context)
        return [pair for group in groups for each in concurrently(prime, group) for pair in each]

    def _send(
        self,
        server: Server,
        endpoint: Endpoint,
        tasks: Sequence[Task],
        limit: float | None,
        primed: Sequence[tuple[Chat, Reply]],
    ) -> list[Reply]:
        def converse(task: Task) -> list[Reply]:
            sent = list(primed)
            for turn in task:
                repeated = [each.prompt_tokens for chat, each in sent if continues(turn, chat)]
                update = {"repeated_tokens": max(repeated, default=0)}
                sent.append((turn, endpoint.chat(turn, limit).model_copy(update=update)))
            return [reply for _, reply in sent[len(primed) :]]

        replies: list[Reply] = []
        groups, started = _groups_that_fit(server, tasks, self.context), clock.now()
        for number, group in enumerate(groups):
            waited = clock.now() - started if number else 0.0
            for first, *later in concurrently(converse, group):
                replies += [_delayed(first, waited), *later]
        if any(is_impossible(reply, self.model, server.loaded) for reply in replies):
            raise EngineFailure("The engine reported a physically impossible speed.")
        return replies

    def _check_fit(self, server: Server, plan: Plan) -> None:
        for name, turn in plan.must_fit.items():
            if (length := len(server.prompt_tokens(turn))) >= self.context:
                raise BadInput(
                    f"A prompt of the class {name!r} has {length} tokens, and the context is "
                    f"{self.context}. Pass the --context that you use, or remove that prompt."
                )


def batch_curve(server: Server, sizes: Sequence[int]) -> dict[int, float]:
    """Measure the seconds for one forward pass at each batch size.

    Tokens are only appended, because some kinds of KV cache cannot be rolled back.
    """
    if not sizes:
        return {}
    max_tokens = (server.loaded.context or 4096) - 2
    text = server.tokenize(document("curve", 6000))
    tokens, timings = text[: min(_CURVE_START_DEPTH, max_tokens // 4)], dict[int, list[float]]()
    server.prefill_seconds(tokens)
    order = [size for size in sizes for _ in range(3 if size <= _REPEATED_BATCH else 1)]
    random.Random(0).shuffle(order)
    for size in order:
        if len(tokens) + size < min(max_tokens, len(text)):
            tokens = text[: len(tokens) + size]
            timings.setdefault(size, []).append(server.prefill_seconds(tokens))
    return {size: median(times) for size, times in sorted(timings.items())}


def _groups_that_fit(server: Server, tasks: Sequence[Task], context: int) -> list[list[Task]]:
    """Split the tasks into groups that fit in the KV cache together.

    Slots that share one KV cache all fail when it fills. The gateway therefore queues requests that
    do not fit, and a trial does the same.
    """
    if len(tasks) == 1 or not server.loaded.unified_cache:
        return [list(tasks)]
    groups, room = list[list[Task]](), 0
    for task in tasks:
        longest = longest_turn(task)
        needed = len(server.prompt_tokens(longest)) + longest.max_tokens
        if needed > room:
            groups.append([])
            room = context
        groups[-1].append(task)
        room -= needed
    return groups


def _delayed(reply: Reply, seconds: float) -> Reply:
    """Add the time that a request spent queued to its timings."""
    times = ("first_token_seconds", "seconds")
    return reply.model_copy(update={name: getattr(reply, name) + seconds for name in times})


def _warm_up(server: Endpoint, plan: Plan) -> None:
    until = clock.now() + plan.warm_seconds
    # This prompt is long enough to run the prefill kernels, so that their set-up is not timed.
    server.chat(ask(document("warm-up", 160), 3), plan.load_limit)
    while (now := clock.now()) < until:
        server.chat(ask(document(f"heat {now}", 400), 64))


def _transcripts(
    server: Server, plan: Plan, replies: dict[str, list[Reply]]
) -> Iterator[Transcript]:
    for name in plan.rounds:
        for turn, reply in zip(plan.turns(name), replies[name], strict=True):
            answer = server.tokenize(reply.text + reply.tool_calls)
            kind = kind_of(turn.messages, turn.max_tokens)
            yield Transcript(name, server.prompt_tokens(turn), answer, turn.max_tokens, kind)


def _wait_until_idle(process: psutil.Process) -> None:
    """Wait for an engine's threads to stop spinning, since they would slow the other engine."""
    with contextlib.suppress(psutil.Error):
        for _ in range(_IDLE_POLLS):
            before = process.cpu_times()
            clock.sleep(_IDLE_POLL_SECONDS)
            if process.cpu_times() == before:
                return
