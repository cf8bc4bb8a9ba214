"""Starts, watches, pauses and restarts the engine behind the gateway."""

import contextlib
import json
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from inferenceos.cards import check_effect, launch_for
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Loaded, Server
from inferenceos.engines.installed import open_build
from inferenceos.errors import EngineFailure, InferenceOSError, Refused
from inferenceos.machine.owned import ProcessId
from inferenceos.measure.workloads.workload import ask
from inferenceos.options import ServiceOptions
from inferenceos.record import Record
from inferenceos.resolve.serving import ServedSetup
from inferenceos.serving.control import Pause, Resume, Served, State, Status
from inferenceos.serving.draft_sizer import sizer_for
from inferenceos.serving.faults import describe_fault
from inferenceos.serving.liveness import Liveness
from inferenceos.serving.prompt_cache.startup import PAUSE_FOLDER, open_prompt_cache
from inferenceos.serving.traffic import Traffic
from inferenceos.setup import Setup
from inferenceos.store import open_store

_POLL_SECONDS = 0.2
_PROBE_TOKENS = 8
_READ_BACK = ("context", "slots", "threads", "batch", "micro_batch", "cache_types", "drafters")


class Transition(Record):
    state: State
    reason: str
    old_engine: ProcessId | None
    new_engine: ProcessId | None
    setup: Setup


class Supervisor:
    def __init__(
        self, served: ServedSetup, options: ServiceOptions, dialogue: Dialogue, scratch: Path | None
    ) -> None:
        self.served = served
        self.traffic = Traffic()
        self.state: State = "stopped"
        self.engine: ProcessId | None = None
        self.failed = threading.Event()
        self.stopped_gracefully = False
        self._options, self._dialogue, self._scratch = options, dialogue, scratch
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._stack = contextlib.ExitStack()
        self._weights = self._file_stamps()
        self._last_engine: ProcessId | None = None
        self._answered_at_restart = -1
        """The current engine has served a request once `traffic.answered` exceeds this."""
        self._under_test: Server | None = None
        self._pause: tuple[Pause, float] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        watcher = threading.Thread(target=self._watch, daemon=True)
        # Saving has its own thread, so that an engine that hangs during a save is still noticed.
        saver = threading.Thread(target=self._save_when_idle, daemon=True)
        with self._stack:
            self._load(self.served)
            self._open("it was started")
            watcher.start()
            if self.served.keeps_prompts:
                saver.start()
            try:
                yield
            finally:
                self.stop_soon()
                watcher.join()
                with self._lock:
                    self._shut_down()

    def stop_soon(self) -> None:
        """Begin to stop, and cancel any load or test request that is in progress."""
        self._stopping.set()
        if under_test := self._under_test:
            with contextlib.suppress(psutil.Error):
                under_test.process.kill()

    def command(self, name: str, body: bytes) -> str:
        after = 0
        if name == "pause":
            self._begin_pause(Pause.model_validate_json(body))
        elif name == "resume":
            with self._lock:
                self._resume(Resume.model_validate_json(body))
        else:
            after = json.loads(body).get("after", 0)
        return self.status(after).model_dump_json()

    def status(self, after: int = 0) -> Status:
        served = self.served
        return Status(
            state=self.state,
            served=Served(
                model_path=str(served.model.path),
                manifest=served.model.manifest,
                workload=served.workload,
                setup=served.setup,
                pinned=served.pinned,
            ),
            engine=self.engine,
            loaded=self._server.loaded,
            load_seconds=self._server.load_seconds,
            in_flight=self.traffic.in_flight,
            samples=tuple(self.traffic.samples(after)),
            failure=self.traffic.refusal,
        )

    def _watch(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS) and not self.failed.is_set():
            with self._lock:
                try:
                    self._check_engine()
                except InferenceOSError as error:
                    self._give_up(str(error))
                # Any exception would otherwise end this thread and leave the engine unwatched.
                except BaseException as error:
                    self._give_up(f"Its supervision failed with {describe_fault(error)}.")

    def _save_when_idle(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            if self.traffic.server and (cache := self.traffic.prompt_cache):
                cache.work_if_idle()

    def _check_engine(self) -> None:
        if self._pause:
            pause, deadline = self._pause
            if pause.holder.is_gone() or time.monotonic() > deadline:
                self._resume(Resume(proposal=pause.approval.proposal, keep=False))
        elif self.state == "serving" and (loss := self._liveness.loss()):
            self._recover(loss)
        elif (breaks := self.traffic.breaks) and self._server.is_healthy():
            self.traffic.excuse(breaks)

    def _recover(self, loss: str) -> None:
        has_suspects = self.traffic.blame_loss()
        self._stack.close()
        has_served = self.traffic.answered > self._answered_at_restart
        if not has_served and not has_suspects:
            raise EngineFailure(f"Its replacement was lost before it had served a request. {loss}")
        self._transition_to("recovering", loss, None)
        self._load(self.served, like=self._server.loaded)
        if not has_served:
            self._check_that_it_answers()
        self._answered_at_restart = self.traffic.answered
        self._open("the replacement was verified")

    def _check_that_it_answers(self) -> None:
        """Send a test request, to tell a harmful request from an engine that always fails."""
        self._under_test = self._server
        try:
            # A refusal also shows that the engine works: an embedding model accepts no chat.
            with contextlib.suppress(Refused):
                if not self._stopping.is_set():
                    self._server.chat(ask("Hello.", _PROBE_TOKENS))
        except EngineFailure as error:
            raise EngineFailure(f"Its replacement cannot answer any request. {error}") from error
        finally:
            self._under_test = None

    def _begin_pause(self, pause: Pause) -> None:
        approval = pause.approval
        with self._lock:
            if time.time() > approval.lapses_at:
                raise Refused("The approval has lapsed.")
            now = (self.state, self.engine, self.served.setup, self.served.setup.context)
            if now != ("serving", approval.engine, approval.setup, approval.candidate.context):
                raise Refused("The approval was for another engine, setup or context.")
            if self.served.pinned and approval.candidate != approval.setup:
                raise Refused("A deployment or a reviewed profile is served only as it is.")
            self.traffic.hold()
            if not self.traffic.drain(self._options.timeouts.stall_seconds / 2):
                self.traffic.open(self._server, self.traffic.sizer)
                raise Refused("The requests in flight did not finish, so nothing was paused.")
            self._save_prompts()
            self._server.stop()
            self._stack.close()
            self._pause = pause, time.monotonic() + pause.seconds
            self._transition_to("paused", f"proposal {approval.proposal} was approved", None)

    def _resume(self, resume: Resume) -> None:
        if not self._pause or self._pause[0].approval.proposal != resume.proposal:
            raise Refused("That pause is over: it outlasted the time that it was allowed.")
        candidate, self._pause, problem = self._pause[0].approval.candidate, None, None
        if resume.keep:
            try:
                build = open_build(candidate.engine, self._options.cache_dir)
                self._load_and_try(replace(self.served, setup=candidate, build=build))
                return self._open("the approved setup is loaded")
            except InferenceOSError as error:
                self._stack.close()
                problem = error
        try:
            self._load_and_try(self.served)
        except InferenceOSError as error:
            self._give_up(str(error))
            raise
        self._open("the setup from before the pause is back")
        if problem:
            raise Refused(f"The new setup did not start, so the old one is back. {problem}")
        return None

    def _load_and_try(self, served: ServedSetup) -> None:
        self._load(served)
        self._server.chat(ask("Hello.", 2))
        self.served, self._answered_at_restart = served, -1

    def _load(self, served: ServedSetup, like: Loaded | None = None) -> None:
        setup, model, build = served.setup, served.model, served.build
        if self._file_stamps() != self._weights:
            raise EngineFailure(f"{model.path} has changed since it was first loaded.")
        if like and open_build(build.program, self._options.cache_dir).digest != build.digest:
            raise EngineFailure(f"{build.program} has changed since it was first started.")
        launch = launch_for(setup, build, model, setup.context)
        launch = replace(launch, scratch=self._scratch, alias=served.alias)
        timeouts = self._options.timeouts._replace(cancel=self._stopping)
        server: Server = self._stack.enter_context(build.serve(launch, timeouts))
        check_effect(setup, model, server.loaded, trusted=None if served.pinned else setup)
        served.check(server.loaded)
        if like and (changed := _differences(like, server.loaded)):
            raise EngineFailure(f"The replacement differs in its {', '.join(changed)}.")
        self._server, self._liveness = (
            server,
            Liveness(server, self.traffic, self._options.hang_seconds, timeouts.stall_seconds),
        )

    def _file_stamps(self) -> list[tuple[int, int] | None]:
        files = self.served.model.files
        return [(p.stat().st_size, p.stat().st_mtime_ns) if p.exists() else None for p in files]

    def _open(self, reason: str) -> None:
        self.traffic.forget_samples()
        if self.traffic.prompt_cache:
            self.traffic.prompt_cache.close()
        cache = open_prompt_cache(self._server, self.served, self._options, self._dialogue)
        if not cache and self.served.keeps_prompts and not self._server.is_healthy():
            # The attempt has crashed the engine, so the next engine is spared it.
            self.served = replace(self.served, keeps_prompts=False)
        elif cache and not cache.lasting:
            cache.restore_all()
        if self._scratch:  # A pause's files are of no use to a later engine.
            shutil.rmtree(self._scratch / PAUSE_FOLDER, ignore_errors=True)
        self.traffic.prompt_cache = cache
        self.traffic.open(self._server, sizer_for(self.served.setup, self.served.build))
        self._transition_to("serving", reason, ProcessId.of(self._server.process))

    def _save_prompts(self) -> None:
        if cache := self.traffic.prompt_cache:
            cache.save_all()

    def _give_up(self, reason: str) -> None:
        self.traffic.hold()
        self._stack.close()
        if not self._stopping.is_set():
            self.traffic.refusal = f"The engine cannot be recovered. {reason}"
            try:
                self._transition_to("unrecoverable", reason, None)
            finally:
                self.failed.set()

    def _shut_down(self) -> None:
        was_open = self.traffic.is_open
        self.traffic.hold()
        self.traffic.refusal = self.traffic.refusal or "The server is stopping."
        if was_open and self.served.keeps_prompts:
            self._dialogue.status("Saving the conversations")
            self._save_prompts()
        self.stopped_gracefully = self._server.stop() if was_open else self.state == "paused"
        if not self.failed.is_set():
            self._transition_to("stopped", "it was asked to stop", None)

    def _transition_to(self, state: State, reason: str, engine: ProcessId | None) -> None:
        old = self.engine or self._last_engine
        if self.state != "stopped" and state not in ("stopped", "unrecoverable"):
            self._dialogue.say(f"{state.capitalize()}: {reason.rstrip('.')}.")
        self.state, self.engine, self._last_engine = state, engine, old
        transition = Transition(
            state=state, reason=reason, old_engine=old, new_engine=engine, setup=self.served.setup
        )
        try:
            with open_store(self._options.data_dir) as store:
                store.add_event("transition", transition)
        except (InferenceOSError, OSError) as error:  # Such as a full disk.
            self._dialogue.say(f"Serving continues, but the event was not recorded. {error}")


def _differences(old: Loaded, new: Loaded) -> list[str]:
    changed = [name for name in _READ_BACK if getattr(old, name) != getattr(new, name)]
    backends = [
        {b.place for b in each.buffers if not b.on_host and b.size_bytes} for each in (old, new)
    ]
    return changed + ["backend"] * (backends[0] != backends[1])
