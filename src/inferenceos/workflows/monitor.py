"""Watches a running service, and proposes a change when it has become slow."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Literal

import psutil

from inferenceos import clock
from inferenceos.diagnosis.evidence import Evidence, ModelFacts, Speeds
from inferenceos.diagnosis.findings import Finding, bottlenecks
from inferenceos.dialogue import Dialogue
from inferenceos.digests import text_digest
from inferenceos.errors import BadInput, EngineFailure, InferenceOSError
from inferenceos.machine import describe_machine
from inferenceos.machine.usage import watching
from inferenceos.measure.comparison import Comparison
from inferenceos.measure.runner import TrialRunner
from inferenceos.models import open_model
from inferenceos.record import Record, Report
from inferenceos.resolve.digests import weights_digest
from inferenceos.serving.control import Approval, Remote, Served, Status, running_services
from inferenceos.serving.slowdown import Slowdown, SpeedWatch, points_of
from inferenceos.settings import Settings
from inferenceos.setup import Setup, Value, changes_text
from inferenceos.store import open_store, write_report
from inferenceos.store.tune_result import Payoff
from inferenceos.tuning.confirm import confirmer_for
from inferenceos.tuning.policy import performance_state, policy_for
from inferenceos.units import duration_text
from inferenceos.workflows.job import Job, open_job_at
from inferenceos.workflows.payoff import Stopwatch
from inferenceos.workflows.saving import saved_from
from inferenceos.workflows.serve import serve

_POLL_SECONDS, _USAGE_SAMPLE_SECONDS = 1.0, 3.0
_PAYBACK_SECONDS = 3600  # A change must make up for its pause within this time.
_COOLDOWN_SECONDS = 600  # No proposal follows another within this time.
# These estimate the length of an experiment, in passes over the workload and in model loads.
_EXPERIMENT_PASSES, _EXPERIMENT_LOADS = 8, 12
_RECENT_ANSWERS = 5


class Proposal(Record):
    id: str
    finding: Finding | None
    changes: dict[str, Value | None]
    """The changes to try. It is empty if the proposal is only to reload the engine."""
    generating: float
    expected: float
    predicted_gain: float
    pause_seconds: float
    outcome: Literal["not worthwhile", "not approved", "kept", "reverted", "reloaded"]
    reason: str = ""


class MonitorResult(Report):
    url: str
    seconds: float
    requests: int
    """The number of requests that were timed."""
    generating: float | None
    expected: float | None
    proposals: tuple[Proposal, ...]
    payoff: Payoff


def monitor(settings: Settings, flags: Sequence[str], dialogue: Dialogue) -> MonitorResult:
    if settings.approval == "accept":
        raise BadInput("A pause is never automatic: --approval is interactive or reject.")
    with _service(settings, flags, dialogue) as remote:
        watcher = _Monitor(remote, settings, dialogue)
        with contextlib.suppress(KeyboardInterrupt):
            watcher.run()
        return write_report("monitor", watcher.result(), settings.report_policy, dialogue)


@contextlib.contextmanager
def _service(settings: Settings, flags: Sequence[str], dialogue: Dialogue) -> Iterator[Remote]:
    """Yield the running service, or start one if there is none."""
    running = [remote for remote, _ in running_services(settings.data_dir, settings.timeouts)]
    if "port" in settings.model_fields_set:
        running = [each for each in running if each.url.endswith(f":{settings.port}")]
    if running:
        dialogue.say(f"Watching the service at {running[0].url}.")
        yield running[0]
        return
    with serve(settings, flags, dialogue) as service:
        dialogue.say(f"Serving at {service.ready.url}/v1. Key file: {service.ready.key_file}")
        yield service.remote()


@contextlib.contextmanager
def job_for(served: Served, settings: Settings, dialogue: Dialogue) -> Iterator[Job]:
    model = open_model(served.model_path, served.manifest)
    settings = settings.model_copy(update={"workload": served.workload})
    with open_job_at(model, served.setup, settings, dialogue) as job:
        yield job


class _Monitor:
    def __init__(self, remote: Remote, settings: Settings, dialogue: Dialogue) -> None:
        self._remote, self._settings, self._dialogue = remote, settings, dialogue
        self._stopwatch = Stopwatch(dialogue)
        self._proposals: list[Proposal] = []
        self._runners: list[TrialRunner] = []
        self._comparison: Comparison | None = None
        self._recent: list[tuple[float, float | None]] = []
        self._requests = self._last_sample_number = 0
        self._cooldown_until = 0.0

    def run(self) -> None:
        until = time.monotonic() + (self._settings.duration or math.inf)
        watched: Setup | None = None
        engine = None
        while time.monotonic() < until:
            status = self._status()
            if status.served.setup != watched:
                watched, watch = status.served.setup, self._watch_for(status.served)
            if status.engine != engine or time.monotonic() < self._cooldown_until:
                engine = status.engine
                watch.forget_slow_answers()
            for sample in status.samples:
                watch.add(sample)
                expected = watch.expected_seconds(sample.depth)
                self._recent = [*self._recent, (sample.token_seconds, expected)][-_RECENT_ANSWERS:]
                self._requests, self._last_sample_number = self._requests + 1, sample.number
            self._dialogue.status(self._status_line(status))
            # Respond only after a new answer, since an older slowdown may already be over.
            due = status.samples and time.monotonic() >= self._cooldown_until
            if due and status.state == "serving" and (slowdown := watch.slowdown):
                self._proposals.append(self._respond(status, slowdown))
                self._cooldown_until = time.monotonic() + _COOLDOWN_SECONDS
            time.sleep(max(0.0, min(_POLL_SECONDS, until - time.monotonic())))

    def _status(self) -> Status:
        try:
            status = self._remote.status(self._last_sample_number)
        except EngineFailure as error:
            raise EngineFailure(f"The service at {self._remote.url} has stopped.") from error
        if status.state == "unrecoverable":
            raise EngineFailure(status.failure)
        return status

    def _watch_for(self, served: Served) -> SpeedWatch:
        digest = weights_digest(open_model(served.model_path), self._settings.cache_dir)
        with open_store(self._settings.data_dir) as store:
            points = points_of(store.baseline_trials(digest, served.setup))
        if not points:
            self._dialogue.say("This setup has no stored baseline, so the first answers set one.")
        return SpeedWatch(points, self._settings.slowdown_seconds)

    @property
    def _speeds(self) -> tuple[float | None, float | None]:
        """The recent and the expected decode speed, in tokens per second."""
        current, expected = ([t for pair in self._recent if (t := pair[side])] for side in (0, 1))
        return 1 / median(current) if current else None, 1 / median(expected) if expected else None

    def _status_line(self, status: Status) -> str:
        current, expected = self._speeds
        if status.state != "serving" or current is None:
            return f"{status.state.capitalize()}; no answer has been timed"
        against = (
            f"{current / expected:.0%} of its baseline of {expected:.1f}"
            if expected
            else "no baseline yet"
        )
        return f"{current:.1f} tokens/s, {against}"

    def _respond(self, status: Status, slowdown: Slowdown) -> Proposal:
        """Diagnose a slowdown, and propose a fix if it is worth pausing the service for."""
        assert status.engine
        current, expected, setup = slowdown.generating, slowdown.expected, status.served.setup
        self._dialogue.say(f"It has slowed to {current:.1f} tokens/s, from {expected:.1f}.")
        finding = self._diagnose(status, slowdown)
        changes = dict(finding.changes or {}) if finding and not status.served.pinned else {}
        changes = setup.changed(changes).changes_from(setup)
        policy = policy_for(self._settings.effort, performance_state(current / expected))
        gain = min(expected / current, finding.cost or math.inf) if finding else expected / current
        seconds = 2 * status.load_seconds
        if changes:
            seconds += _EXPERIMENT_LOADS * status.load_seconds
            seconds += _EXPERIMENT_PASSES * policy.confirming_pass_seconds
        proposal = Proposal(
            id=text_digest(status.engine, setup, changes, time.time())[:12],
            finding=finding,
            changes=changes,
            generating=current,
            expected=expected,
            predicted_gain=gain,
            pause_seconds=seconds,
            outcome="not worthwhile",
        )
        seconds_saved = _PAYBACK_SECONDS * slowdown.busy_share * (1 - 1 / gain)
        if finding and not changes and finding.changes != {}:
            reason = finding.fix
        elif gain < policy.worthwhile_gain or seconds > min(seconds_saved, policy.limit_seconds):
            reason = f"A pause of {duration_text(seconds)} would cost more than it could gain."
        else:
            proposal, reason = self._propose(proposal, status), None
        proposal = proposal.model_copy(update={"reason": reason or proposal.reason})
        self._dialogue.say(f"{proposal.outcome.capitalize()}. {proposal.reason}")
        with contextlib.suppress(InferenceOSError), open_store(self._settings.data_dir) as store:
            store.add_event("proposal", proposal)
        return proposal

    def _diagnose(self, status: Status, slowdown: Slowdown) -> Finding | None:
        """Find the main cause from the clients' own requests, without sending any."""
        assert status.engine
        try:
            with watching(psutil.Process(status.engine.pid)) as usage:
                clock.sleep(_USAGE_SAMPLE_SECONDS)
                measured_usage = usage()
            machine = describe_machine(status.engine.pid)
        except (psutil.Error, ProcessLookupError):
            return None
        evidence = Evidence(
            machine=machine,
            model=ModelFacts.of(open_model(status.served.model_path)),
            settings=dict(status.served.setup.settings),
            loaded=status.loaded,
            speeds=Speeds(generating=slowdown.generating),
            earlier_generating=slowdown.expected,
            usage=measured_usage,
        )
        if finding := next(iter(bottlenecks(evidence)), None):
            self._dialogue.say(f"{finding.title}: {'; '.join(finding.evidence)}.")
        return finding

    def _propose(self, proposal: Proposal, status: Status) -> Proposal:
        assert status.engine
        setup, approval_seconds = status.served.setup, self._settings.approval_seconds
        approval = Approval(
            proposal=proposal.id,
            setup=setup,
            candidate=setup.changed(proposal.changes),
            engine=status.engine,
            lapses_at=time.time() + approval_seconds,
        )
        action = (
            f"try {changes_text(proposal.changes)}" if proposal.changes else "reload the engine"
        )
        question = (
            f"Hold requests for about {duration_text(proposal.pause_seconds)} to {action}? It may "
            f"gain up to {proposal.predicted_gain:.1f} times (predicted)."
        )
        if self._settings.approval == "reject" or not self._dialogue.ask(
            question, approval_seconds
        ):
            return _with_outcome(proposal, "not approved", f"The proposal was to {action}.")
        try:
            return self._carry_out(proposal, approval, status.served)
        except InferenceOSError as error:
            return _with_outcome(proposal, "reverted", str(error))

    def _carry_out(self, proposal: Proposal, approval: Approval, served: Served) -> Proposal:
        if not proposal.changes:
            with self._remote.paused(approval, proposal.pause_seconds):
                self._remote.keep(approval)
            return _with_outcome(proposal, "reloaded", "The new engine answers.")
        with (
            job_for(served, self._settings, self._dialogue) as job,
            job.measuring("monitor", self._remote.paused(approval, proposal.pause_seconds)) as (
                runner,
                run,
            ),
        ):
            confirmer = confirmer_for(job.inputs, runner, approval.candidate)
            verdict = confirmer.verdict(approval.candidate)
            self._runners.append(runner)
            if verdict.outcome != "improved" or verdict.trade_offs:
                run.finish(verdict)
                return _with_outcome(
                    proposal, "reverted", f"{'; '.join(verdict.trade_offs) or verdict.reason}."
                )
            self._remote.keep(approval)
            # A tune may have saved a better setup since this service started.
            saves = not (job.in_use and job.in_use.saved) or job.in_use.setup == served.setup
            run.finish(verdict, saved_from(verdict, job, run) if saves else None)
        undo = "If those change, `inferenceos rollback` undoes it."
        assert verdict.comparison
        self._comparison = verdict.comparison
        return _with_outcome(
            proposal,
            "kept",
            f"It is {verdict.comparison.speedup.estimate:.2f} times as fast, under today's "
            f"conditions. {undo if saves else 'A different setup is saved, and stays saved.'}",
        )

    def result(self) -> MonitorResult:
        current, expected = self._speeds
        return MonitorResult(
            url=self._remote.url,
            seconds=self._stopwatch.seconds,
            requests=self._requests,
            generating=current,
            expected=expected,
            proposals=tuple(self._proposals),
            payoff=self._stopwatch.payoff(
                [self._comparison] if self._comparison else None, self._runners
            ),
        )


def _with_outcome(proposal: Proposal, outcome: str, reason: str) -> Proposal:
    return proposal.model_copy(update={"outcome": outcome, "reason": reason})
