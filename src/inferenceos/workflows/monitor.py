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
from inferenceos.measure.experiment import Comparison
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

_POLL_SECONDS, _LOOK_SECONDS = 1.0, 3.0
_HORIZON_SECONDS = 3600  # A change must earn its interruption back within this.
_QUIET_SECONDS = 600  # After a proposal, however it ended.
_EXPERIMENT_PASSES, _EXPERIMENT_LOADS = 8, 12
_RECENT = 5


class Proposal(Record):
    id: str
    finding: Finding | None
    changes: dict[str, Value | None]
    """Empty for a plain reload."""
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
    """Those that were timed."""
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
        self._requests = self._seen = 0
        self._quiet_until = 0.0

    def run(self) -> None:
        until = time.monotonic() + (self._settings.duration or math.inf)
        watched: Setup | None = None
        engine = None
        while time.monotonic() < until:
            status = self._status()
            if status.served.setup != watched:
                watched, watch = status.served.setup, self._watch_for(status.served)
            if status.engine != engine or time.monotonic() < self._quiet_until:
                engine = status.engine
                watch.forget_slow_answers()
            for sample in status.samples:
                watch.add(sample)
                expected = watch.expected_seconds(sample.depth)
                self._recent = [*self._recent, (sample.token_seconds, expected)][-_RECENT:]
                self._requests, self._seen = self._requests + 1, sample.number
            self._dialogue.status(self._line(status))
            # Only on a fresh answer, so that a slowdown which is over starts nothing.
            due = status.samples and time.monotonic() >= self._quiet_until
            if due and status.state == "serving" and (slowdown := watch.slowdown):
                self._proposals.append(self._respond(status, slowdown))
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
            time.sleep(max(0.0, min(_POLL_SECONDS, until - time.monotonic())))

    def _status(self) -> Status:
        try:
            status = self._remote.status(self._seen)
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
        now, usual = ([t for pair in self._recent if (t := pair[side])] for side in (0, 1))
        return 1 / median(now) if now else None, 1 / median(usual) if usual else None

    def _line(self, status: Status) -> str:
        now, usual = self._speeds
        if status.state != "serving" or now is None:
            return f"{status.state.capitalize()}; no answer has been timed"
        against = (
            f"{now / usual:.0%} of its baseline of {usual:.1f}" if usual else "no baseline yet"
        )
        return f"{now:.1f} tokens/s, {against}"

    def _respond(self, status: Status, slowdown: Slowdown) -> Proposal:
        assert status.engine
        now, usual, setup = slowdown.generating, slowdown.expected, status.served.setup
        self._dialogue.say(f"It has slowed to {now:.1f} tokens/s, from {usual:.1f}.")
        finding = self._diagnose(status, slowdown)
        changes = dict(finding.changes or {}) if finding and not status.served.pinned else {}
        changes = setup.changed(changes).changes_from(setup)
        policy = policy_for(self._settings.effort, performance_state(now / usual))
        gain = min(usual / now, finding.cost or math.inf) if finding else usual / now
        seconds = 2 * status.load_seconds
        if changes:
            seconds += _EXPERIMENT_LOADS * status.load_seconds
            seconds += _EXPERIMENT_PASSES * policy.confirming_pass_seconds
        proposal = Proposal(
            id=text_digest(status.engine, setup, changes, time.time())[:12],
            finding=finding,
            changes=changes,
            generating=now,
            expected=usual,
            predicted_gain=gain,
            pause_seconds=seconds,
            outcome="not worthwhile",
        )
        saving = _HORIZON_SECONDS * slowdown.busy_share * (1 - 1 / gain)
        if finding and not changes and finding.changes != {}:
            reason = finding.fix
        elif gain < policy.worthwhile_gain or seconds > min(saving, policy.limit_seconds):
            reason = f"A pause of {duration_text(seconds)} would cost more than it could gain."
        else:
            proposal, reason = self._propose(proposal, status), None
        proposal = proposal.model_copy(update={"reason": reason or proposal.reason})
        self._dialogue.say(f"{proposal.outcome.capitalize()}. {proposal.reason}")
        with contextlib.suppress(InferenceOSError), open_store(self._settings.data_dir) as store:
            store.add_event("proposal", proposal)
        return proposal

    def _diagnose(self, status: Status, slowdown: Slowdown) -> Finding | None:
        """From the clients' own requests; it sends none."""
        assert status.engine
        try:
            with watching(psutil.Process(status.engine.pid)) as usage:
                clock.sleep(_LOOK_SECONDS)
                used = usage()
            machine = describe_machine(status.engine.pid)
        except (psutil.Error, ProcessLookupError):
            return None
        seen = Evidence(
            machine=machine,
            model=ModelFacts.of(open_model(status.served.model_path)),
            settings=dict(status.served.setup.settings),
            loaded=status.loaded,
            speeds=Speeds(generating=slowdown.generating),
            earlier_generating=slowdown.expected,
            usage=used,
        )
        if finding := next(iter(bottlenecks(seen)), None):
            self._dialogue.say(f"{finding.title}: {'; '.join(finding.evidence)}.")
        return finding

    def _propose(self, proposal: Proposal, status: Status) -> Proposal:
        assert status.engine
        setup, patience = status.served.setup, self._settings.approval_seconds
        approval = Approval(
            proposal=proposal.id,
            setup=setup,
            candidate=setup.changed(proposal.changes),
            engine=status.engine,
            lapses_at=time.time() + patience,
        )
        what = f"try {changes_text(proposal.changes)}" if proposal.changes else "reload the engine"
        question = (
            f"Hold requests for about {duration_text(proposal.pause_seconds)} to {what}? It may "
            f"gain up to {proposal.predicted_gain:.1f} times (predicted)."
        )
        if self._settings.approval == "reject" or not self._dialogue.ask(question, patience):
            return _ended(proposal, "not approved", f"The proposal was to {what}.")
        try:
            return self._carry_out(proposal, approval, status.served)
        except InferenceOSError as error:
            return _ended(proposal, "reverted", str(error))

    def _carry_out(self, proposal: Proposal, approval: Approval, served: Served) -> Proposal:
        if not proposal.changes:
            with self._remote.paused(approval, proposal.pause_seconds):
                self._remote.keep(approval)
            return _ended(proposal, "reloaded", "The new engine answers.")
        with (
            job_for(served, self._settings, self._dialogue) as job,
            job.measuring("monitor", self._remote.paused(approval, proposal.pause_seconds)) as (
                runner,
                run,
            ),
        ):
            verdict = confirmer_for(job.inputs, runner, approval.candidate).verdict(
                approval.candidate
            )
            self._runners.append(runner)
            if verdict.outcome != "improved" or verdict.trade_offs:
                run.finish(verdict)
                return _ended(
                    proposal, "reverted", f"{'; '.join(verdict.trade_offs) or verdict.reason}."
                )
            self._remote.keep(approval)
            # A tune may have saved a better setup since this service started.
            saves = not (job.in_use and job.in_use.saved) or job.in_use.setup == served.setup
            run.finish(verdict, saved_from(verdict, job, run) if saves else None)
        undo = "When they pass, `inferenceos rollback` undoes it."
        assert verdict.comparison
        self._comparison = verdict.comparison
        return _ended(
            proposal,
            "kept",
            f"It is {verdict.comparison.speedup.estimate:.2f} times as fast, under today's "
            f"conditions. {undo if saves else 'The saved setup is another, and is unchanged.'}",
        )

    def result(self) -> MonitorResult:
        now, usual = self._speeds
        return MonitorResult(
            url=self._remote.url,
            seconds=self._stopwatch.seconds,
            requests=self._requests,
            generating=now,
            expected=usual,
            proposals=tuple(self._proposals),
            payoff=self._stopwatch.payoff(
                [self._comparison] if self._comparison else None, self._runners
            ),
        )


def _ended(proposal: Proposal, outcome: str, reason: str) -> Proposal:
    return proposal.model_copy(update={"outcome": outcome, "reason": reason})
