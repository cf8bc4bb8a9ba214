"""Describes the machine, and the CPU features and GPUs that each engine build can use."""

from inferenceos.dialogue import Dialogue
from inferenceos.engines import Build, Device
from inferenceos.engines.installed import missing_features, named_or_all_builds
from inferenceos.machine import Machine, describe_machine, host, throughput
from inferenceos.machine.readings import Reading, read_idle
from inferenceos.record import Record, Report
from inferenceos.settings import Settings
from inferenceos.store import write_report


class EngineInfo(Record):
    name: str
    program: str
    digest: str
    cpu_features: tuple[str, ...] | None
    missing_cpu_features: tuple[str, ...]
    devices: tuple[Device, ...]
    unseen_gpus: tuple[str, ...]


class Engines(Record):
    engines: tuple[EngineInfo, ...]


class Profile(Report):
    machine: Machine
    available_memory_bytes: int
    memory_bandwidth_bytes_per_second: float
    load: Reading
    counters: dict[str, float | None]
    engines: tuple[EngineInfo, ...]


def describe_engines(builds: list[Build], machine: Machine) -> Engines:
    return Engines(engines=tuple(_describe(build, machine) for build in builds))


def _describe(build: Build, machine: Machine) -> EngineInfo:
    devices, real_gpus = build.devices(), [gpu for gpu in machine.gpus if not gpu.emulated]
    # Drivers and engines add their own suffixes to a device's name.
    unseen = (
        gpu.name
        for gpu in real_gpus
        if not any(gpu.name in d.name or d.name in gpu.name for d in devices)
    )
    return EngineInfo(
        name=build.name,
        program=build.program,
        digest=build.digest,
        cpu_features=build.cpu_features,
        missing_cpu_features=tuple(missing_features(build, machine)),
        devices=tuple(devices),
        unseen_gpus=tuple(dict.fromkeys(unseen)),
    )


def profile(settings: Settings, dialogue: Dialogue) -> Profile:
    machine = describe_machine()
    builds = named_or_all_builds(settings.engine, settings.cache_dir, dialogue)
    dialogue.status("Measuring load and memory bandwidth")
    result = Profile(
        machine=machine,
        available_memory_bytes=host.available_memory_bytes(),
        load=read_idle(),
        counters=host.counters(),
        memory_bandwidth_bytes_per_second=throughput.measure_bandwidth(machine.working_threads),
        engines=describe_engines(builds, machine).engines,
    )
    return write_report("profile", result, settings.report_policy, dialogue)
