"""Prepares a command that measures: it resolves the options and takes the measuring lock."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from inferenceos.cards import launch_for
from inferenceos.dialogue import Dialogue
from inferenceos.digests import text_digest
from inferenceos.engines import Build, Endpoint, Server
from inferenceos.engines.installed import open_build
from inferenceos.errors import BadInput, InferenceOSError, Unsupported
from inferenceos.machine import assumed_power_source, describe_machine
from inferenceos.machine.gpu_readings import energy_counters
from inferenceos.measure.loads import Loader
from inferenceos.measure.runner import TrialRunner
from inferenceos.measure.workloads.file import load_workload
from inferenceos.measure.workloads.workload import Workload
from inferenceos.models import Model
from inferenceos.models.find import find_model
from inferenceos.options import Timeouts
from inferenceos.resolve.digests import is_hashed, weights_digest
from inferenceos.resolve.drafts import usable_drafts
from inferenceos.resolve.given import read_request
from inferenceos.resolve.prompt_cache import cards_set_by_prompt_cache
from inferenceos.resolve.saved import InUse, latest_tune, setup_in_use
from inferenceos.resolve.starting_point import (
    StartingPoint,
    setup_in_use_if_no_model_named,
    starting_point,
)
from inferenceos.settings import Settings
from inferenceos.setup import ENGINE, Setup
from inferenceos.store import Run, Store, Subject, open_store
from inferenceos.tuning.inputs import TuneInputs
from inferenceos.workflows.compile_offer import with_compiled_engine
from inferenceos.workflows.measuring_lock import begin_measuring, measuring_lock


@dataclass(frozen=True)
class Job:
    """Everything that a measuring command works with, once its options are resolved."""

    inputs: TuneInputs
    subject: Subject
    """The model, workload and starting setup, in the form that the store records."""
    in_use: InUse | None
    store: Store
    settings: Settings
    dialogue: Dialogue
    loader: Loader
    """The first runner's loader, which may already hold the starting setup."""
    runners: list[TrialRunner] = field(default_factory=list)
    """One runner for each call of `measuring`."""

    @property
    def start(self) -> Setup:
        return self.inputs.start

    def starting_from(self, setup: Setup) -> "Job":
        subject = self.subject.model_copy(update={"start": setup})
        return replace(self, inputs=replace(self.inputs, start=setup), subject=subject)

    @contextlib.contextmanager
    def measuring(
        self, kind: str, pause: contextlib.AbstractContextManager[None] | None = None
    ) -> Iterator[tuple[TrialRunner, Run]]:
        """Begin a run of that kind in the store, and yield a trial runner and the run.

        `pause` is held throughout, to keep a running service from disturbing the measurements.
        """
        with pause or contextlib.nullcontext():
            noise_check = begin_measuring(self.settings.validity_rules, self.dialogue)
            run = self._begin_run(kind)
            runner = TrialRunner(
                model=self.inputs.model,
                context=self.start.context,
                builds=self.inputs.builds,
                timeouts=self.settings.timeouts,
                noise_check=noise_check,
                journal=run,
                dialogue=self.dialogue,
                start=self.start,
                gateway=_behind_gateway,
                loader=Loader() if self.runners else self.loader,
            )
            self.runners.append(runner)
            yield runner, run

    def _begin_run(self, kind: str) -> Run:
        """Begin a run in the store, under three digests.

        `study` covers what a timing depends on, so runs that share it can reuse each other's
        trials. `request` covers the search's options, so a run that shares both is a repeat.
        `family` covers the machine, the model's architecture and quantisation, and the goal. Runs
        that share it use each other's measured gains to decide what to try first.
        """
        inputs, options, subject = self.inputs, self.inputs.options, self.subject
        study = text_digest(
            inputs.identity,
            (
                subject.context,
                subject.workload,
                self.start.get("gpu"),
                self.settings.reserve_vram,
                inputs.workload.identity,
                subject.power_source,
                self.start.flags,
            ),
            sorted(build.digest for build in inputs.builds),
            [weights_digest(draft, self.settings.cache_dir) for draft in inputs.drafts],
            options.concurrency,
        )
        request = text_digest(
            kind,
            options.effort,
            options.time_limit_seconds,
            options.goal,
            sorted(options.skipped_cards),
            inputs.users_own.settings,
            self.dialogue.can_ask,
        )
        model = inputs.model
        family = text_digest(subject.machine, model.architecture, model.main_type, options.goal)
        return self.store.begin(kind, subject, study, request, family)


def _behind_gateway(
    server: Server, setup: Setup, build: Build, timeouts: Timeouts
) -> contextlib.AbstractContextManager[Endpoint]:
    # The HTTP server is slow to import, and few tunes need it.
    from inferenceos.serving.gateway.for_trials import behind_gateway

    return behind_gateway(server, setup, build, timeouts)


@contextlib.contextmanager
def open_job(
    settings: Settings,
    flags: Sequence[str],
    dialogue: Dialogue,
    tuning: bool = False,
    compile_engine: bool = False,
    measures: bool = True,
    preload: bool = False,
) -> Iterator[Job]:
    """Resolve the options into a job, and hold the measuring lock while it is open.

    A job for `tuning` takes no model or engine from the last tune, may offer to compile an engine,
    and starts from a saved setup even if the user gives flags.

    With `measures` false, it neither takes the lock nor loads the model. With `preload`, the
    starting setup is loaded while new weights are being hashed, and is kept for the first trial.
    """
    request = settings.setup_request(flags)
    workload, draft = _checked_options(settings, dialogue)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(open_store(settings.data_dir))
        last_tune = None if tuning else latest_tune(store, request)
        given = read_request(request, settings.sources, dialogue, last_tune, tuning)
        if tuning and ENGINE not in settings.tune_options.skipped_cards:
            builds = with_compiled_engine(given, describe_machine(), compile_engine, dialogue)
            given = replace(given, builds=builds)
        is_new = not is_hashed(given.model, settings.cache_dir)
        dialogue.status("Hashing the model's weights" if is_new else "Looking up your setup")
        # Another command may hold the lock and save a setup, so take the lock before reading one.
        if measures:
            stack.enter_context(measuring_lock(settings.data_dir, dialogue))
        implied_setup = setup_in_use_if_no_model_named(given, store, dialogue)
        if implied_setup and not request.workload:
            with contextlib.suppress(BadInput):  # The workload's file may be gone.
                workload = load_workload(
                    implied_setup.tune.workload, settings.tune_options.concurrency
                )
        timeouts = settings.timeouts if measures else None
        start = starting_point(
            given, workload.name, implied_setup, store, timeouts, dialogue, saved_beats_flags=tuning
        )
        loader = stack.enter_context(contextlib.closing(Loader()))
        if preload:
            _load_while_hashing(given.model, start, loader, settings)
        yield _job(given.model, draft, workload, start, store, settings, dialogue, loader)


def _load_while_hashing(
    model: Model, start: StartingPoint, loader: Loader, settings: Settings
) -> None:
    if is_hashed(model, settings.cache_dir):
        return
    # A daemon thread lets Ctrl+C end the command at once. If it fails, `_job` hashes again.
    hashing = threading.Thread(target=_hash_quietly, args=(model, settings.cache_dir), daemon=True)
    hashing.start()
    setup, build = start.setup, start.builds[0]
    with contextlib.suppress(Unsupported):
        loader.preload(build, launch_for(setup, build, model, setup.context), settings.timeouts)
    hashing.join()


def _hash_quietly(model: Model, cache: Path) -> None:
    with contextlib.suppress(OSError, InferenceOSError):
        weights_digest(model, cache)


@contextlib.contextmanager
def open_job_at(
    model: Model, setup: Setup, settings: Settings, dialogue: Dialogue
) -> Iterator[Job]:
    """Open a job for a command that already knows its model and setup."""
    workload, draft = _checked_options(settings, dialogue)
    cache = settings.cache_dir
    with open_store(settings.data_dir) as store, measuring_lock(settings.data_dir, dialogue):
        in_use = setup_in_use(store, weights_digest(model, cache), setup.context, workload.name)
        source = in_use.tune.context_source if in_use else None
        start = StartingPoint(setup, [open_build(setup.engine, cache)], setup, source, in_use)
        yield _job(model, draft, workload, start, store, settings, dialogue, Loader())


def _checked_options(settings: Settings, dialogue: Dialogue) -> tuple[Workload, Model | None]:
    """Refuse bad input before any engine is installed. Return the workload and the named draft."""
    if settings.tune_options.goal == "energy" and not energy_counters():
        raise BadInput(
            "--goal energy needs an energy counter, and neither NVML's nor RAPL's can be read "
            "here. Use --goal speed: the same work done sooner usually takes less energy."
        )
    workload = load_workload(settings.workload or "mixed", settings.tune_options.concurrency)
    draft = find_model(settings.draft, settings.cache_dir, dialogue) if settings.draft else None
    return workload, draft


def _job(
    model: Model,
    draft: Model | None,
    workload: Workload,
    start: StartingPoint,
    store: Store,
    settings: Settings,
    dialogue: Dialogue,
    loader: Loader,
) -> Job:
    options, cache = settings.tune_options, settings.cache_dir
    skipped = options.skipped_cards | cards_set_by_prompt_cache(model, settings.data_dir, cache)
    inputs = TuneInputs(
        machine=describe_machine(),
        model=model,
        model_digest=weights_digest(model, cache),
        builds=start.builds,
        drafts=[] if "draft" in options.skipped_cards else usable_drafts(model, draft, cache),
        workload=workload,
        start=start.setup,
        users_own=start.users_own,
        options=options._replace(skipped_cards=skipped),
    )
    subject = Subject(
        model_path=str(model.path),
        model_digest=inputs.model_digest,
        model_file_bytes=model.path.stat().st_size,
        context=start.setup.context,
        workload=workload.name,
        power_source=assumed_power_source(),
        machine=inputs.machine.traits(),
        start=start.setup,
        manifest=model.manifest,
        context_source=start.context_source,
    )
    return Job(inputs, subject, start.in_use, store, settings, dialogue, loader)
