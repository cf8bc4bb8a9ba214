"""The rules, on evidence that benchmarks/faults.py recorded, and on evidence written here."""

import gzip
import json
from pathlib import Path

import pytest
from faults import EXPECTED, ON_A_GPU
from hypothesis import given
from hypothesis import strategies as st

from inferenceos.diagnosis.evidence import Evidence, ModelFacts, speeds_of
from inferenceos.diagnosis.findings import bottlenecks, find
from inferenceos.diagnosis.rules import RULES
from inferenceos.measure.trial import Trial
from inferenceos.models import Model
from inferenceos.models.header import Tensor
from inferenceos.units import GIB, MIB

FIXTURES = Path(__file__).parents[1] / "fixtures"


def recorded(name):
    return json.loads((FIXTURES / f"evidence/{name}.json").read_text())


def staged(base="healthy", **changes):
    seen = {**recorded(base), "staged": True}
    for key, value in changes.items():
        seen[key] = {**seen.get(key, {}), **value} if isinstance(value, dict) else value
    return Evidence.model_validate(seen)


def primary(seen):
    return next((finding.id for finding in bottlenecks(seen)), None)


def on_gpu(share, generating, name="Card", backend="CUDA0", loaded=(), **changes):
    """An 8 GiB model on a card of 500 GB/s."""
    sizes = {backend: 8 * GIB * share, "CPU_Mapped": 8 * GIB * (1 - share)}
    gpu = {"name": name, "runtime": "cuda", "memory_bytes": 12 * GIB, "bytes_per_second": 500e9}
    return staged(
        machine={"gpus": [gpu]},
        model={"weight_bytes": 8 * GIB, "bytes_per_token": 8 * GIB, "input_table_bytes": 0},
        speeds={"generating": generating, "reading": None},
        loaded={
            "buffers": [
                {"place": k, "use": "weights", "size_bytes": int(v)} for k, v in sizes.items() if v
            ],
            "devices": [{"id": backend, "name": name, "free_bytes": 12 * GIB}],
            **dict(loaded),
        },
        **changes,
    )


SLOW = {"generating": 30}
HYBRID = {"cores": [{"cpus": [n], "fast": n < 2} for n in range(4)], "allowed_cpus": range(4)}
REPLY = {"prompt_tokens": 9, "tokens": 9, "first_token_seconds": 3, "seconds": 4, "load_seconds": 3}
AGAIN = {"users_own": False, "shared": 0.97, "prefix": 0.97, "prompt_tokens": 900}
WRITTEN = {
    "slow_cores": staged(machine=HYBRID, loaded={"threads": 4}, speeds=SLOW),
    "efficiency_mode": staged(usage={"efficiency_mode": True}, speeds=SLOW),
    "numa_placement": staged(machine={"numa_nodes": 2}, speeds=SLOW),
    "blas_backend": staged(loaded={"blas": True}, speeds=SLOW),
    "memory_pressure": staged(usage={"memory_stall": 0.4}, speeds=SLOW),
    "long_prompts": staged(short_speeds=recorded("healthy")["speeds"], speeds=SLOW, depth=4000),
    "model_reloads": staged(replies=[REPLY] * 3),
    "prompt_cache_misses": staged(
        model={"windowed": True}, reuse=[{**AGAIN, "answer_tokens": 64, "reread_tokens": 900}]
    ),
    "gpu_unused": on_gpu(0, 4, engine_sees_gpu=False),
    "gpu_underused": on_gpu(0.25, 5, loaded={"micro_batch": 2048}),
    "vram_limited": on_gpu(0.5, 8, usage={"gpu_free_bytes": GIB}),
    "vram_spill": on_gpu(1, 4, usage={"gpu_free_bytes": 0, "gpu_spilled_bytes": GIB}),
    "cpu_fallback": on_gpu(1, 8, loaded={"graph_splits": 66, "cache_types": ["q8_0", "q5_1"]}),
    "slow_gpu_memory": on_gpu(1, 6, name="AMD Radeon", backend="Vulkan0"),
    "weak_gpu": staged(
        loaded={"buffers": [{"place": "Vulkan0", "use": "weights", "size_bytes": GIB}]},
        speeds={"generating": 1},
    ),
}
NO_COST_IN_SPEED = {
    "growing_caches": staged(usage={"available_memory_bytes": 2 * GIB}),
    "weights_resident_twice": staged(
        loaded={"buffers": [{"place": "CPU_REPACK", "use": "weights", "size_bytes": 300 * MIB}]},
        usage={"available_memory_bytes": 300 * MIB, "peak_memory_bytes": 800 * MIB},
    ),
}


@pytest.mark.parametrize(
    ("fault", "finding"), [*(EXPECTED | ON_A_GPU).items(), ("healthy", None), ("healthy-gpu", None)]
)
def test_each_recorded_fault_gives_its_finding(fault, finding):
    assert primary(Evidence.model_validate(recorded(fault))) == finding


@pytest.mark.parametrize("finding", WRITTEN)
def test_each_written_fault_gives_its_finding(finding):
    assert primary(WRITTEN[finding]) == finding


@pytest.mark.parametrize("finding", NO_COST_IN_SPEED)
def test_a_waste_of_memory_is_mentioned_with_no_cost(finding):
    assert {each.id: each.cost for each in find(NO_COST_IN_SPEED[finding])}[finding] is None


def test_every_rule_has_a_case_here_and_an_entry_in_the_docs():
    assert {*EXPECTED.values(), *WRITTEN, *NO_COST_IN_SPEED} == set(RULES)
    manual = (FIXTURES.parents[1] / "docs/diagnosis.md").read_text()
    assert [key for key in RULES if f"| `{key}` |" not in manual] == []


def test_the_engines_own_fitting_on_an_h100_is_limited_by_its_memory():
    facts = json.loads(gzip.decompress((FIXTURES / "dense-8.json.gz").read_bytes()))
    trial = Trial.model_validate(next(t for t in facts["trials"] if t["purpose"] == "observe"))
    model = Model((Path("m"),), facts["metadata"], [Tensor(*each) for each in facts["tensors"]])
    seen = Evidence(
        machine=facts["machine"],
        model=ModelFacts.of(model),
        loaded=trial.loaded,
        bandwidth=facts["bandwidth"],
        speeds=speeds_of(trial.replies["requests"]),
    )
    assert {"vram_limited", "small_micro_batch"} <= {each.id for each in find(seen)}


def test_a_busy_resource_that_costs_nothing_is_no_bottleneck():
    fast = {"generating": staged().ceiling.generating * 0.9}
    assert primary(staged(speeds=fast, usage={"foreign_load": 0.5, "memory_stall": 0.5})) is None
    assert primary(on_gpu(1, 50, usage={"gpu_busy": 1.0, "gpu_free_bytes": 0})) is None
    assert primary(staged("threads", controls={"too_many_threads": 1.02})) is None


@given(st.sampled_from(list(EXPECTED)), st.floats(0.01, 1000))
def test_a_spoiled_run_shows_nothing_at_any_speed(fault, speed):
    seen = staged(fault, spoiled="the power source changed", speeds={"generating": speed})
    assert bottlenecks(seen) == []


def test_with_nothing_known_nothing_is_claimed():
    assert (find(Evidence()), Evidence().gap) == ([], None)
