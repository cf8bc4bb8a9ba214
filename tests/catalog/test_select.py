import pytest
from hypothesis import given
from hypothesis import strategies as st
from profiles import catalog_of, profile, request

from inferenceos.catalog import local
from inferenceos.catalog.benchmark import Benchmark
from inferenceos.catalog.format import load
from inferenceos.catalog.select import NO_OVERRIDES, NoCompatibleProfile, select
from inferenceos.errors import BadInput
from inferenceos.machine import Gpu, describe_machine
from inferenceos.units import GIB

OTHER = "sha256:" + "b" * 64
TWO = catalog_of(profile("a", 1), profile("b", 2))


def evidence(catalog, name, **changes):
    fields = {
        "schema_version": "inferenceos-benchmark-v1",
        "result_digest": "",
        "profile_id": name,
        "profile_digest": next(p.profile_digest for p in catalog.profiles if p.id == name),
        "catalog_digest": catalog.catalog_digest,
        "workload": "mixed",
        "attested": True,
        "mismatches": [],
        "passed": True,
        "requests": 9,
        "stability_basis_points": 10_000,
        "median_tokens_per_second_milli": 1000,
        "baseline_memory_bytes": 0,
        "peak_memory_bytes": GIB,
        "recovery_memory_bytes": 0,
    }
    return Benchmark(**{**fields, **changes}).sealed()


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("model", "id", "hf:owner/other"),
        ("model", "content_digest", OTHER),
        ("model", "format", "safetensors"),
        ("model", "quantization", "q4_0"),
        ("hardware", "class", "other"),
        ("hardware", "os", "darwin"),
        ("hardware", "architecture", "arm64"),
        ("hardware", "accelerator_kind", "cuda"),
        ("hardware", "minimum_accelerator_memory_bytes", 7 * GIB),
        ("hardware", "unified_memory", False),
        ("runtime", "backend_id", "llamafile-managed"),
        ("runtime", "contract_version", "v2"),
        ("runtime", "runtime_artifact_digest", OTHER),
        ("tuning", "context_tokens", 1024),
        ("tuning", "context_tokens", 16384),
        ("tuning", "parallelism", 5),
        ("tuning", "gpu_offload_layers", 1),
        ("tuning", "reserve_memory_bytes", 4 * GIB + 1),
    ],
)
def test_one_mismatch_is_explained_and_there_is_no_fallback(part, field, value):
    with pytest.raises(NoCompatibleProfile) as refusal:
        select(catalog_of(profile("a", **{part: {field: value}})), request())
    assert refusal.value.passed_over["a"].startswith(part)


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=6
    )
)
def test_the_order_is_speed_then_priority_then_memory_then_id(ranks):
    catalog = catalog_of(
        *(
            profile(str(n), priority, tuning={"estimated_memory_bytes": size})
            for n, (_, priority, size) in enumerate(ranks)
        )
    )
    records = [
        evidence(catalog, str(n), median_tokens_per_second_milli=speed)
        for n, (speed, *_) in enumerate(ranks)
        if speed
    ]
    why = select(catalog, request(evidence=records[::-1])).explanation
    expected = sorted(range(len(ranks)), key=lambda n: (-ranks[n][0], *ranks[n][1:], n))
    assert why.compatible_profiles == tuple(map(str, expected))
    assert (why.basis == "validated-local-benchmark") == bool(records)
    assert len(why.passed_over) == len(ranks) - 1


@pytest.mark.parametrize(
    "flaw",
    [
        {"profile_digest": OTHER},
        {"catalog_digest": OTHER},
        {"attested": False},
        {"passed": False},
        {"stability_basis_points": 9899},
        {"median_tokens_per_second_milli": 0},
        {"peak_memory_bytes": 9 * GIB},
        {"recovery_memory_bytes": GIB // 2},
    ],
)
def test_one_bad_record_fails_the_whole_selection(flaw):
    with pytest.raises(BadInput, match=next(iter(flaw))):
        select(TWO, request(evidence=[evidence(TWO, "a"), evidence(TWO, "b", **flaw)]))


@given(st.integers(1, 8192), st.integers(1, 1024), st.integers(1, 4))
def test_overrides_only_ever_lower(context, batch, gib):
    changes = {"context_tokens": context, "batch_size": batch, "maximum_memory_bytes": gib * GIB}
    asked = request(
        overrides=NO_OVERRIDES.model_copy(update={**changes, "require_profile_id": "b"})
    )
    if 2048 <= context <= 4096 and batch <= 512 and gib in (2, 3):
        chosen = select(TWO, asked).effective
        assert (chosen.profile.id, chosen.tuning.context_tokens) == ("b", context)
        assert chosen.memory_budget_bytes == gib * GIB
    else:
        with pytest.raises(BadInput, match="only lower"):
            select(TWO, asked)


@pytest.mark.parametrize(
    ("system", "architecture", "gpu", "met"),
    [
        ("darwin", "arm64", ("Apple M2", "metal", 11), {"apple-silicon-8gb"}),
        ("windows", "x64", ("NVIDIA GeForce RTX 4070", "cuda", 12), {"nvidia-cuda-8gb"}),
        ("windows", "x64", ("NVIDIA GeForce RTX 2060", "cuda", 6), set()),
        ("linux", "x64", None, {"linux-cpu-4gb"}),
    ],
)
def test_other_machines_find_their_published_classes(published, system, architecture, gpu, met):
    gpus = (
        [
            Gpu(
                name=gpu[0],
                runtime=gpu[1],
                memory_bytes=gpu[2] * GIB,
                unified_memory=system == "darwin",
            )
        ]
        if gpu
        else []
    )
    machine = describe_machine().model_copy(
        update={"system": system, "architecture": architecture, "gpus": gpus}
    )
    catalog = load(published / "catalogs/catalog-v3.golden.b3b7199.json")
    _, *found = local.classes_met(local.discover(machine), catalog)
    assert {(each.class_, each.os) for each in found} == {(name, system) for name in met}
