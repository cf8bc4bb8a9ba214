"""Real offload without a GPU: to a software Vulkan device, and to RPC workers on loopback."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest
from shapes import SHAPES, write_shape
from support.harness import User, eventually, measuring_job, save, served

import inferenceos
from inferenceos import clock
from inferenceos.cards import ALL_LAYERS, Layout
from inferenceos.engines.llamacpp.build import program_in
from inferenceos.engines.process import free_port, supervised
from inferenceos.errors import BadInput
from inferenceos.machine import Gpu, describe_machine, host
from inferenceos.machine.platform import EnergyCounter
from inferenceos.measure.plan import Plan
from inferenceos.settings import load_settings
from inferenceos.tuning.gpu_placement import placer_for
from inferenceos.tuning.pilot import first_that_loads, fix_large_faults
from inferenceos.tuning.search_log import SearchLog
from inferenceos.units import GIB
from inferenceos.workflows.diagnose.target import own_setup
from inferenceos.workflows.job import open_job


@pytest.fixture
def vulkan(conda, monkeypatch, pytestconfig):
    if not any(gpu.emulated for gpu in describe_machine().gpus):
        pytest.skip("needs a software Vulkan device, as from Debian's mesa-vulkan-drivers")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    # Compiling the shaders takes longer than any of these tests.
    monkeypatch.setenv("MESA_SHADER_CACHE_DIR", str(pytestconfig.rootpath / ".cache/shaders"))
    return {"engine": [conda.program]}


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    return {
        name: write_shape(SHAPES[f"toy-{name}"], folder / f"{name}.gguf")
        for name in ("moe", "dense")
    }


@pytest.mark.parametrize(
    ("toy", "values"),
    [
        ("moe", {"gpu_layers": ALL_LAYERS, "cpu_experts": 4, "load_mode": "none"}),
        ("dense", {"gpu_layers": ALL_LAYERS, "cpu_ffn": 2, "cpu_output": True}),
        ("dense", {"gpu_layers": 3, "cache_on_gpu": False}),
    ],
)
def test_a_placement_is_confirmed_from_the_buffers(vulkan, toys, toy, values):
    with measuring_job(**vulkan, model=toys[toy], context=512) as (job, runner):
        setup = job.start.changed(values)
        with runner.load(setup) as server:
            loaded = server.loaded
        estimate = runner.estimate(setup)
    meant = Layout.of(job.inputs.model).on_device(setup).total
    assert loaded.size_of("weights", on_host=False) == pytest.approx(meant, rel=0.02)
    assert estimate.needed_bytes[0] == pytest.approx(loaded.device_bytes, abs=2 << 20)


def test_layers_that_were_offloaded_only_in_name_are_not_a_result(conda, starter):
    with measuring_job(engine=[conda.program], model=starter.path, context=512) as (job, runner):
        failure = runner.try_trial(
            job.start.changed({"gpu_layers": ALL_LAYERS}), Plan("test", {})
        ).failure
    assert "but holds 0 MiB" in failure


def test_the_users_own_layer_count_fails_no_candidate_where_there_is_no_gpu(conda, tiny):
    with measuring_job(["-ngl", "99"], engine=[conda.program], model=tiny) as (job, runner):
        candidate = job.start.changed({"threads": 1})
        assert placer_for(job.inputs, runner).fitted(candidate) == candidate
        with runner.load(candidate) as server:
            assert server.loaded.threads == 1


@pytest.mark.slow
def test_the_stress_fills_the_context_and_reports_what_is_left(vulkan, toys):
    with measuring_job(**vulkan, model=toys["dense"], context=256) as (job, runner):
        trial = runner.try_trial(job.start, Plan("stress", {}, stress=True))
    assert (trial.stress.tokens, trial.stress.slots, trial.stress.measured) == (256, 4, False)
    assert trial.stress.free_bytes == trial.loaded.devices[0].free_bytes - trial.loaded.device_bytes


def test_the_gpus_time_is_broken_down_by_operation(vulkan, toys):
    with measuring_job(**vulkan, model=toys["dense"], context=256) as (job, runner):
        seconds = own_setup(job, runner, None, []).time_operations()
    assert min(seconds["MUL_MAT"], seconds["MUL_MAT_VEC"]) > 0


@pytest.mark.slow
def test_the_search_discovers_that_the_cpu_alone_is_faster(vulkan, toys):
    settings = load_settings(**vulkan, model=toys["dense"], context=256, workload="chat")
    with open_job(settings, [], User()) as job, job.measuring("tune") as (runner, run):
        search_log = SearchLog(runner, run)
        baseline = first_that_loads(job.inputs, search_log)
        best = fix_large_faults(job.inputs, search_log, baseline)
    assert baseline.loaded.device_bytes > 0
    assert (best.setup.get("device"), best.loaded.device_bytes) == ("none", 0)


@pytest.mark.slow
def test_a_whole_tune_that_starts_on_the_software_device_moves_to_the_cpu(vulkan, starter):
    result = inferenceos.tune(**vulkan, model=starter.path, workload="chat", yes=True)
    assert (result.saved, result.setup.get("device")) == (True, "none")
    assert result.verdicts[-1].quality.passed


def test_a_setup_that_no_longer_fits_is_served_with_the_engines_fitting(vulkan, toys):
    options = {**vulkan, "model": toys["dense"], "context": 256}
    save(options, {"gpu_layers": ALL_LAYERS, "cpu_ffn": 2, "threads": 1}, device_bytes=999 * GIB)
    ready, user = served(options)
    assert ready.setup.settings == (("threads", 1),)
    assert user.was_told("own fitting")
    save(options, {"gpu_layers": ALL_LAYERS, "cpu_ffn": 2}, device_bytes=1)
    assert served(options)[0].setup.get("cpu_ffn") == 2


def test_a_split_over_two_rpc_workers(engine, toys):
    worker = program_in(Path(engine.program).parent, "ggml-rpc-server")
    if not worker:
        pytest.skip(
            "needs an engine with RPC: set INFERENCEOS_TEST_ENGINE to one from `engine build`"
        )
    ports = [free_port(), free_port()]
    with contextlib.ExitStack() as stack:
        for port in ports:
            child = stack.enter_context(supervised([str(worker), "-p", str(port)], os.environ))
            eventually(child.process.net_connections)
        options = {"engine": [engine.program], "model": toys["dense"], "context": 512}
        with measuring_job(**options, rpc=",".join(f"127.0.0.1:{port}" for port in ports)) as (
            job,
            runner,
        ):
            with runner.load(job.start.changed({"tensor_split": "1,6"})) as server:
                weights = [each for each in server.loaded.buffers if each.use == "weights"]
            first, second = (
                next(b.size_bytes for b in weights if f":{p}]" in b.place) for p in ports
            )
            assert second > 4 * first
            assert len(runner.estimate(job.start).free_bytes) == 2


def test_a_gpu_is_named_to_the_engine_by_uuid_which_is_never_stored(standin, home, monkeypatch):
    gpus = [Gpu(name="Card", runtime="cuda", uuid=f"GPU-secret-{n}") for n in range(2)]
    for module in ("cards.gpu", "machine.gpus"):
        monkeypatch.setattr(f"inferenceos.{module}.nvidia_gpus", lambda: gpus)
    inferenceos.tune(**standin(), gpu=1, time=0.01)
    with inferenceos.serve(**standin(), port=0) as service:
        assert (
            psutil.Process(service.ready.engine_pid).environ()["CUDA_VISIBLE_DEVICES"]
            == "GPU-secret-1"
        )
    assert not any(b"secret-1" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    with pytest.raises(BadInput, match="no NVIDIA GPU 2"):
        inferenceos.tune(**standin(), gpu=2)


def test_the_energy_goal_counts_joules_or_says_that_it_cannot(standin, monkeypatch):
    options = {
        **standin({"when": "--flash-attn off", "token_ms": 0.4}),
        "goal": "energy",
        "effort": "quick",
    }
    monkeypatch.setattr("inferenceos.machine.gpu_readings.nvml", lambda: None)
    monkeypatch.setattr(host, "energy_counters", list)
    with pytest.raises(BadInput, match="neither NVML's nor RAPL's"):
        inferenceos.tune(**options)
    # A steady 40 W, on a counter that wraps.
    monkeypatch.setattr(host, "energy_counters", lambda: [EnergyCounter(40 * clock.now() % 50, 50)])
    metrics = inferenceos.tune(**options).verdicts[-1].comparison.metrics
    assert metrics["joules"].after.estimate == pytest.approx(
        40 * metrics["request_seconds"].after.estimate, rel=0.05
    )
