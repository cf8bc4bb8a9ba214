"""Everything that a measuring command needs, gathered once."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from inferenceos.cards import Demand, Situation, card_named
from inferenceos.cards.draft import method_of
from inferenceos.dialogue import Dialogue
from inferenceos.digests import text_digest
from inferenceos.engines import Build, Loaded
from inferenceos.engines.installed import (
    build_engine,
    distinct,
    missing_features,
    with_native_engine,
)
from inferenceos.errors import BadInput
from inferenceos.machine import Machine, describe_machine, host, throughput
from inferenceos.machine.gpu_readings import energy_counters
from inferenceos.machine.readings import read_idle
from inferenceos.measure.builtin import BUILT_IN
from inferenceos.measure.lab import Lab
from inferenceos.measure.validity import Referee
from inferenceos.measure.workload import Workload
from inferenceos.measure.workload_file import load_workload
from inferenceos.models import Model
from inferenceos.models.find import find_model
from inferenceos.models.library import drafts_for
from inferenceos.resolve.given import Given, read_options, weights_digest
from inferenceos.resolve.saved import (
    InUse,
    latest_tune,
    power_source,
    restore,
    setup_for_model,
    setup_in_use,
    usual_model,
)
from inferenceos.resolve.users_setup import Context, users_context, users_setup
from inferenceos.settings import Settings
from inferenceos.setup import ENGINE, Setup
from inferenceos.store import Run, Store, Subject, open_store
from inferenceos.units import MIB

_BUSY_SHARE = 0.2
_DRAFTS_TRIED = 2
_CPU_SLACK = 1.5  # How much longer than its bandwidth allows a CPU usually takes over a token.


@dataclass(frozen=True)
class Bench:
    settings: Settings
    dialogue: Dialogue
    store: Store
    machine: Machine
    model: Model
    builds: Sequence[Build]
    drafts: Sequence[Model]
    workload: Workload
    skipped: frozenset[str]
    subject: Subject
    in_use: InUse | None
    users_own: Setup
    """From the flags after `--`, or the engine's defaults."""
    last_diagnosis: str | None = None
    """Of the starting setup, as JSON."""

    @property
    def start(self) -> Setup:
        return self.subject.start

    @cached_property
    def bandwidth(self) -> float:
        return throughput.measure_bandwidth(self.machine.working_threads)

    @property
    def identity(self) -> str:
        """It changes with the weights, the machine, or a file that the flags name."""
        files = (Path(word).stat() for word in self.start.flags if os.path.isfile(word))  # noqa: PTH113
        marks = [(file.st_size, file.st_mtime_ns) for file in files]
        return text_digest(self.subject.model_digest, self.subject.machine, *marks)

    def build_of(self, setup: Setup) -> Build:
        return next(build for build in self.builds if build.program == setup.engine)

    def defaults_of(self, setup: Setup) -> Setup:
        """The engine's defaults, but for skipped cards and the user's slots, which hold context."""
        kept = (self.skipped | {"slots"}) - {ENGINE}
        return setup.defaults().changed(
            {key: self.start.get(key) for key in kept if self.start.get(key) == setup.get(key)}
        )

    def situation(
        self,
        setup: Setup,
        loaded: Loaded,
        longest_prompt: float,
        token_seconds: float | None = None,
    ) -> Situation:
        settings = self.settings
        return Situation(
            machine=self.machine,
            model=self.model,
            setup=setup,
            build=self.build_of(setup),
            loaded=loaded,
            demand=Demand(
                round(longest_prompt),
                self.workload.reuses_prompts,
                settings.concurrency,
                settings.goal,
                settings.reserve_vram * MIB,
                may_trim_history=self.workload.name not in BUILT_IN,
            ),
            free_memory_bytes=host.available_memory_bytes(),
            builds=tuple(self.builds),
            drafts=tuple(self.drafts),
            cpu_alone_gain=token_seconds
            * self.bandwidth
            / (_CPU_SLACK * self.model.bytes_per_token)
            if token_seconds and loaded.device_bytes
            else 1.0,
        )

    @contextlib.contextmanager
    def measuring(
        self, kind: str, pause: contextlib.AbstractContextManager[None] | None = None
    ) -> Iterator[tuple[Lab, Run]]:
        with machine_to_ourselves(self.settings, self.dialogue, pause) as referee:
            run = self.begin(kind)
            lab = Lab(
                self.model,
                self.start.context,
                self.builds,
                self.settings,
                referee,
                run,
                self.dialogue,
            )
            lab.start = self.start
            yield lab, run

    def begin(self, kind: str) -> Run:
        on, settings = self.subject, self.settings
        study = text_digest(
            self.identity,
            (
                on.context,
                on.workload,
                on.start.get("gpu"),
                settings.reserve_vram,
                self.workload.identity,
                on.power_source,
                on.start.flags,
            ),
            sorted(build.digest for build in self.builds),
            [weights_digest(draft, settings) for draft in self.drafts],
            settings.concurrency,
        )
        request = text_digest(
            kind,
            settings.effort,
            settings.time,
            settings.goal,
            sorted(self.skipped),
            self.users_own.settings,
            self.dialogue.can_ask,
        )
        family = text_digest(
            on.machine, self.model.architecture, self.model.main_type, settings.goal
        )
        return self.store.begin(kind, on, study, request, family)


@contextlib.contextmanager
def measuring_turn(settings: Settings, dialogue: Dialogue) -> Iterator[None]:
    """Waits until no other command of ours is measuring. It may be entered again."""
    settings.data_dir.mkdir(parents=True, exist_ok=True)
    lock = FileLock(settings.data_dir / "measuring.lock", is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        dialogue.say("Another InferenceOS command is measuring. Waiting for it to finish.")
        with dialogue.waiting():
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def machine_to_ourselves(
    settings: Settings,
    dialogue: Dialogue,
    pause: contextlib.AbstractContextManager[None] | None = None,
) -> Iterator[Referee]:
    """As far as our own commands go. `pause` stops a service, once it is our turn."""
    with measuring_turn(settings, dialogue), pause or contextlib.nullcontext():
        idle = read_idle()
        if (idle.foreign_load or 0) > _BUSY_SHARE:
            dialogue.say(f"Other programs are using {idle.foreign_load:.0%} of the CPU.")
        dialogue.say("Measuring. Please leave the machine alone until this is done.")
        yield Referee(settings, idle)


@contextlib.contextmanager
def open_bench(
    settings: Settings,
    flags: Sequence[str],
    dialogue: Dialogue,
    tuning: bool = False,
    compile_engine: bool = False,
    at: tuple[Model, Setup] | None = None,
    measures: bool = True,
) -> Iterator[Bench]:
    """A tune starts from the saved setup; a single step takes the flags that it was given first.

    `at` gives the model and the start outright.
    """
    if at:
        exact = {"model": None, "engine": (at[1].engine,), "context": at[1].context}
        settings = settings.model_copy(update=exact)
    skipped = frozenset(card_named(name).id for name in settings.skip)
    workload = load_workload(settings.workload or "mixed")
    draft = find_model(settings.draft, settings.cache_dir, dialogue) if settings.draft else None
    if settings.goal == "energy" and not energy_counters():
        raise BadInput(
            "--goal energy needs an energy counter, and neither NVML's nor RAPL's can be read "
            "here. Use --goal speed: the same work done sooner usually takes less energy."
        )
    machine = describe_machine()
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(open_store(settings.data_dir))
        last = None if at or tuning else latest_tune(store, settings)
        given = read_options(
            settings, flags, machine, dialogue, last.start.engine if last and not flags else None
        )
        last, builds = None if given.model else last, given.builds
        model = at[0] if at else given.model or usual_model(last, settings, dialogue)
        if not (at or given.model or flags or settings.rpc):
            builds = with_native_engine(builds, model, settings, dialogue)
        if tuning:
            builds = _with_better_engine(builds, machine, settings, compile_engine, dialogue)
        dialogue.status("Identifying the weights")
        digest = weights_digest(model, settings)
        # The command that we wait for may save a setup, so ours is read only afterwards.
        if measures:
            stack.enter_context(measuring_turn(settings, dialogue))
        as_served = None
        if last and not flags:
            as_served = setup_for_model(store, model, given.context, builds, settings, dialogue)
        if as_served and not settings.workload:
            with contextlib.suppress(BadInput):  # Its file may be gone.
                workload = load_workload(as_served.tune.workload)
        if at:
            context = Context(at[1].context, "option")
        else:
            earlier = as_served or _earlier_flags(store, given, model, digest, workload.name)
            context = _context(given, earlier, last, model, settings, dialogue, measures)
        found = as_served or setup_in_use(store, digest, context.tokens, workload.name)
        start = own = (
            at[1]
            if at
            else users_setup(given, builds[0], model, context.tokens, settings, dialogue, measures)
        )
        if found and (found.saved or as_served) and not at and (tuning or not flags):
            start, builds = _from_saved(found, own, given, model, builds, settings, dialogue)
            own = own.with_flags(start.flags) if own.engine == start.engine else own
        if at and found:
            context = context._replace(source=found.tune.context_source or "option")
        subject = Subject(
            model_path=str(model.path),
            model_digest=digest,
            model_file_bytes=model.path.stat().st_size,
            context=context.tokens,
            workload=workload.name,
            power_source=power_source(),
            machine=machine.traits(),
            start=start,
            manifest=model.manifest,
            context_source=context.source,
        )
        drafts = _drafts(model, draft, settings) if "draft" not in skipped else []
        yield Bench(
            settings,
            dialogue,
            store,
            machine,
            model,
            builds,
            drafts,
            workload,
            skipped,
            subject,
            found,
            own,
            store.latest_result("diagnose", subject),
        )


def _earlier_flags(
    store: Store, given: Given, model: Model, digest: str, workload: str
) -> InUse | None:
    """A saved setup keeps the user's flags, and so it keeps the context that they gave."""
    found = None if given.has_flags else setup_in_use(store, digest, given.context, workload)
    if not (found and found.saved and found.tune.manifest == model.manifest):
        return None
    return found if given.context or found.tune.context_source == "flags" else None


def _context(
    given: Given,
    earlier: InUse | None,
    last: Subject | None,
    model: Model,
    settings: Settings,
    dialogue: Dialogue,
    may_load: bool,
) -> Context:
    if earlier:
        source = earlier.tune.context_source or "option"
        return Context(earlier.tune.context, "option" if given.context else source)
    if last and not (given.context or given.has_flags or model.manifest):
        return Context(model.context_for(min(last.context, model.context_limit or 0)), "option")
    return users_context(given, model, settings, dialogue, may_load)


def _from_saved(
    found: InUse,
    own: Setup,
    given: Given,
    model: Model,
    builds: list[Build],
    settings: Settings,
    dialogue: Dialogue,
) -> tuple[Setup, list[Build]]:
    stored = found.setup.with_flags(own.flags) if given.has_flags or settings.rpc else found.setup
    stored = stored.changed({"gpu": own.get("gpu")} if settings.gpu is not None else {})
    start, its_builds = restore(stored, found.source, model, builds, settings, dialogue)
    if own.flags and its_builds[0].values_of(own.flags[0]) is None:
        dialogue.say(
            f"The saved setup runs on {its_builds[0].name}, which cannot take {own.flags[0]}, so "
            "the tune starts from your flags."
        )
        return own, builds
    if found.setup.flags and stored.flags != found.setup.flags:
        dialogue.say(f"Your flags replace the saved ones: {' '.join(found.setup.flags)}")
    if found.source:
        dialogue.say(f"Starting from the setup saved on {found.source.saved_at:%Y-%m-%d}.")
    return start, its_builds


def _drafts(model: Model, named: Model | None, settings: Settings) -> list[Model]:
    if named is None:
        return list(itertools.islice(drafts_for(model, settings.cache_dir), _DRAFTS_TRIED))
    if method_of(named) == "draft-simple" and not model.shares_tokenizer(named):
        raise BadInput(
            f"{named.path} has another tokenizer than the model, so it cannot draft for it."
        )
    return [named]


def _with_better_engine(
    builds: list[Build], machine: Machine, settings: Settings, wanted: bool, dialogue: Dialogue
) -> list[Build]:
    nvidia = [gpu.name for gpu in machine.gpus if gpu.runtime == "cuda"]
    # Those that a compiled one could stand in for.
    peers = [build for build in builds if build.values_of("--model") is not None]
    if peers and all(missing_features(build, machine) for build in peers):
        unused = f"this CPU's {', '.join(missing_features(peers[0], machine)[:5])}"
    elif peers and nvidia and not any(build.devices() for build in peers):
        unused = f"the {nvidia[0]}"
    else:
        if wanted:
            dialogue.say("An engine here already uses this machine fully; none is compiled.")
        return builds
    dialogue.say(
        f"The engine {peers[0].name} does not use {unused}. One compiled for this machine is "
        "usually several times as fast, which no setting can match."
    )
    if wanted or dialogue.ask("Compile one now? It takes a few minutes."):
        return distinct([*builds, build_engine(settings, dialogue)])
    dialogue.say("To get it, add --build-engine, or run `inferenceos engine build`.")
    return builds
