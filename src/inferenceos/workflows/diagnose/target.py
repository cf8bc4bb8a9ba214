"""What a diagnosis examines: a setup that we load, or a server that the user runs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from inferenceos.cards import launch_for, read_flags, supported_part
from inferenceos.diagnosis.evidence import Evidence, ModelFacts
from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Endpoint
from inferenceos.engines.attach import Attached, attach
from inferenceos.engines.installed import looks_like_engine, missing_features, open_build
from inferenceos.errors import BadInput, InferenceOSError, Unsupported
from inferenceos.machine import describe_machine, throughput
from inferenceos.machine.usage import process_tree
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.validity import NoiseCheck
from inferenceos.measure.workloads.file import load_workload
from inferenceos.measure.workloads.workload import Workload, ask
from inferenceos.models import open_model
from inferenceos.models.find import find_model
from inferenceos.models.memory import DEFAULT_MICRO_BATCH
from inferenceos.record import Record
from inferenceos.settings import Settings
from inferenceos.setup import Changes
from inferenceos.store import Run
from inferenceos.store.keys import read_key
from inferenceos.tuning.search_hints import evidence_before_loading
from inferenceos.workflows.job import Job, open_job
from inferenceos.workflows.measuring_lock import begin_measuring, measuring_lock


class Visit(NamedTuple):
    endpoint: Endpoint
    process: psutil.Process | None
    known: Evidence
    """The facts that can be read without sending a request."""


@dataclass(kw_only=True)
class DiagnosisTarget(ABC):
    settings: Settings
    dialogue: Dialogue
    workload: Workload
    noise_check: NoiseCheck
    flags: Sequence[str] = ()
    model_name: str | None = None
    unseen: list[str] = field(default_factory=list)

    @abstractmethod
    def visit(self) -> AbstractContextManager[Visit]: ...

    @abstractmethod
    def _own_endpoint(self) -> AbstractContextManager[Endpoint]: ...

    def changed(self, changes: Changes) -> AbstractContextManager[Endpoint]:
        raise Unsupported("it needs an engine that we start, with --model and no --url")

    def time_operations(self) -> dict[str, float]:
        raise Unsupported("they need an engine that we start, with --model and no --url")

    def finish(self, result: Record) -> None:  # noqa: B027 - only our own runs are stored
        pass

    def processes(self, engine: psutil.Process | None) -> list[psutil.Process]:
        """Return all the processes that serve the model."""
        return process_tree(engine) if engine else []

    @contextlib.contextmanager
    def reasoner(self) -> Iterator[tuple[str, Endpoint]]:
        if not (name := self.settings.reasoning_model):
            with self._own_endpoint() as endpoint:
                yield "the model under test", endpoint
            return
        settings = self.settings.model_copy(update={"model": name, "context": None, "rpc": None})
        with open_job(settings, (), self.dialogue) as job:
            setup, build = job.start, job.inputs.builds[0]
            launch = launch_for(setup, build, job.inputs.model, setup.context)
            with build.serve(launch, settings.timeouts) as server:
                yield job.inputs.model.name, server

    def arguments_for(self, command: Sequence[str]) -> list[str]:
        """Return the arguments with which `command` would use the same model and setup."""
        given = self.settings
        if command[0] == "engine":
            return []
        if command[0] == "external" and given.url:
            options = {"url": given.url, "model": given.model, "api-key-file": given.api_key_file}
            return [str(w) for key, value in options.items() if value for w in (f"--{key}", value)]
        words = ["--model", self.model_name or "MODEL"]
        words += ["--context", str(given.context)] if given.context else []
        words += [word for name in given.engine for word in ("--engine", name)]
        if given.workload and "--workload" not in command:
            words += ["--workload", given.workload]
        return [*words, "--", *self.flags] if self.flags else words


@dataclass(kw_only=True)
class OwnSetup(DiagnosisTarget):
    job: Job
    runner: TrialRunner
    run: Run

    @contextlib.contextmanager
    def visit(self) -> Iterator[Visit]:
        job = self.job
        known = evidence_before_loading(job.inputs, job.start).model_copy(
            update={"arithmetic": throughput.measure_arithmetic(), "can_reload": True}
        )
        if known.gpus:
            sees = bool(self.job.inputs.build_of(job.start).devices())
            other = (
                None if sees else next((b.program for b in job.inputs.builds if b.devices()), None)
            )
            better = other or known.better_engine
            known = known.model_copy(update={"engine_sees_gpu": sees, "better_engine": better})
        with (
            self.runner.load(job.start) as server,
            self.runner.endpoint(server, job.start) as endpoint,
        ):
            yield Visit(
                endpoint, server.process, known.model_copy(update={"loaded": server.loaded})
            )

    def _own_endpoint(self) -> AbstractContextManager[Endpoint]:
        return self.runner.load(self.job.start)

    @contextlib.contextmanager
    def changed(self, changes: Changes) -> Iterator[Endpoint]:
        wanted = self.job.start.changed(changes)
        setup = supported_part(wanted, self.job.inputs.build_of(wanted))[0]
        with self.runner.load(setup) as server, self.runner.endpoint(server, setup) as endpoint:
            yield endpoint

    def time_operations(self) -> dict[str, float]:
        setup, build = self.job.start, self.job.inputs.build_of(self.job.start)
        launch = launch_for(setup, build, self.job.inputs.model, setup.context)
        self.dialogue.status("Timing the GPU's operations")
        request = ask("Count to twenty.", 8, ignore_eos=True)
        return build.time_operations(launch, self.settings.timeouts, request)

    def finish(self, result: Record) -> None:
        self.run.finish(result)


@dataclass(kw_only=True)
class RunningServer(DiagnosisTarget):
    server: Attached

    @contextlib.contextmanager
    def visit(self) -> Iterator[Visit]:
        server = self.server
        known = Evidence(loaded=server.endpoint.loaded)
        self.unseen.append("the load log, with its buffers and graph splits")
        if server.local:
            known = self._with_model(self._with_process(known))
        else:
            self.unseen.append("the server's machine, process and model file, which are elsewhere")
        yield Visit(server.endpoint, server.process, known)

    def _own_endpoint(self) -> AbstractContextManager[Endpoint]:
        self.dialogue.say("Sending the server two more requests, for its opinion.")
        return contextlib.nullcontext(self.server.endpoint)

    def processes(self, engine: psutil.Process | None) -> list[psutil.Process]:
        return list(self.server.processes)

    def _with_model(self, known: Evidence) -> Evidence:
        assert known.machine
        try:
            model = open_model(Path(self._resolve_path(self.server.model_path or "")))
        except (BadInput, OSError):
            if not self.settings.model or self.server.model_name:
                self.unseen.append(
                    "the model's file, which the ceiling needs; name it with --model"
                )
                return known
            model = find_model(self.settings.model, self.settings.cache_dir, self.dialogue)
        self.model_name = self.server.model_name or str(model.path)
        limits = {
            "bandwidth": throughput.measure_bandwidth(known.machine.working_threads),
            "arithmetic": throughput.measure_arithmetic(),
        }
        return known.model_copy(update={"model": ModelFacts.of(model), **limits})

    def _with_process(self, known: Evidence) -> Evidence:
        process = self.server.process
        known = known.model_copy(
            update={"machine": describe_machine(process.pid if process else None)}
        )
        if process is None:
            self.unseen.append("the server's process, which is another user's or in a container")
            return known
        try:
            return self._with_flags(known, process)
        except (InferenceOSError, psutil.Error, OSError):
            self.unseen.append("the engine's build and flags")
            return known

    def _with_flags(self, known: Evidence, process: psutil.Process) -> Evidence:
        assert known.machine
        # Reading a build's capabilities runs it, which is safe only for the user's own process.
        if process.username() != psutil.Process().username() or self.server.model_name:
            raise Unsupported("not ours to run")
        if not looks_like_engine(Path(process.exe())):
            raise Unsupported("not an engine")
        build: Build = open_build(process.exe(), self.settings.cache_dir)
        self.flags = build.without_server_flags(
            list(map(self._resolve_path, process.cmdline()[1:]))
        )
        values = read_flags(self.flags, build).values
        threads = values.get("threads") or sum(core.fast for core in known.machine.cores)
        micro_batch = int(values.get("micro_batch", DEFAULT_MICRO_BATCH))
        from_flags = {
            "threads": threads,
            "prompt_threads": values.get("prompt_threads", threads),
            "micro_batch": min(micro_batch, int(values.get("batch", micro_batch))),
        }
        return known.model_copy(
            update={
                "settings": values,
                "loaded": known.loaded.model_copy(update=from_flags),
                "missing_cpu_features": tuple(missing_features(build, known.machine)),
                "engine_sees_gpu": bool(build.devices()) if known.gpus else None,
            }
        )

    def _resolve_path(self, word: str) -> str:
        """Resolve a file path against the server's working directory. Return other words as is."""
        with contextlib.suppress(psutil.Error, OSError):
            if self.server.process and (path := Path(self.server.process.cwd(), word)).is_file():
                return str(path)
        return word


def own_setup(job: Job, runner: TrialRunner, run: Run, flags: Sequence[str]) -> OwnSetup:
    return OwnSetup(
        settings=job.settings,
        dialogue=job.dialogue,
        workload=job.inputs.workload,
        noise_check=runner.noise_check,
        flags=flags,
        model_name=job.settings.model or str(job.inputs.model.path),
        job=job,
        runner=runner,
        run=run,
    )


@contextlib.contextmanager
def open_target(
    settings: Settings, flags: Sequence[str], dialogue: Dialogue, kind: str
) -> Iterator[DiagnosisTarget]:
    if not settings.url:
        with open_job(settings, flags, dialogue) as job, job.measuring(kind) as (runner, run):
            yield own_setup(job, runner, run, flags)
        return
    if flags:
        raise BadInput("--url watches a server as it is, so it takes no flags after `--`.")
    workload = load_workload(settings.workload or "mixed")
    key = read_key(settings.api_key_file) if settings.api_key_file else None
    with (
        attach(settings.url, key, settings.model, settings.timeouts, dialogue) as server,
        measuring_lock(settings.data_dir, dialogue),
    ):
        noise_check = begin_measuring(settings.validity_rules, dialogue)
        dialogue.say(
            f"Sending chat requests to {server.endpoint.url}. None of its settings change."
        )
        yield RunningServer(
            settings=settings,
            dialogue=dialogue,
            workload=workload,
            noise_check=noise_check,
            server=server,
        )
