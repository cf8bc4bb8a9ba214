"""A benchmark record for one profile, tied by digests to that profile and its catalog."""

from pathlib import Path
from typing import Literal, Self

from inferenceos.catalog import codec
from inferenceos.catalog import values as v
from inferenceos.catalog.format import Catalog
from inferenceos.errors import BadInput
from inferenceos.units import MIB

# At least 99% of the loads must succeed. The unit is basis points.
_STABLE = 9900


class Benchmark(v.Closed):
    schema_version: Literal["inferenceos-benchmark-v1"]
    result_digest: str
    profile_id: v.Name
    profile_digest: v.Digest
    catalog_digest: v.Digest
    workload: str
    """The name of a built-in workload, or a digest of the requests."""
    attested: v.Flag
    mismatches: tuple[str, ...]
    """What differed from the profile or was not reported. Any entry makes the run diagnostic."""
    passed: v.Flag
    requests: v.Count
    stability_basis_points: v.Count
    median_tokens_per_second_milli: v.Count
    baseline_memory_bytes: v.Count
    peak_memory_bytes: v.Count
    recovery_memory_bytes: v.Count

    def sealed(self) -> Self:
        digest = codec.digest({**self.model_dump(), "result_digest": ""})
        return self.model_copy(update={"result_digest": digest})

    def flaw(self, catalog: Catalog) -> str | None:
        profile = next((each for each in catalog.profiles if each.id == self.profile_id), None)
        if profile is None:
            return "profile_id: the catalog has no such profile"
        baseline, peak = self.baseline_memory_bytes, self.peak_memory_bytes
        peak_fits = 0 < peak <= profile.hardware.minimum_accelerator_memory_bytes
        recovered = self.recovery_memory_bytes <= min(
            peak, baseline + max(64 * MIB, baseline // 10)
        )
        holds = {
            "result_digest: the record was altered": self == self.sealed(),
            "profile_digest: it is stale": self.profile_digest == profile.profile_digest,
            "catalog_digest: it is stale": self.catalog_digest == catalog.catalog_digest,
            "attested: the run is only diagnostic": self.attested and not self.mismatches,
            "passed: the run failed": self.passed,
            "stability_basis_points: under 9900": self.stability_basis_points >= _STABLE,
            "median_tokens_per_second_milli: it is 0": self.median_tokens_per_second_milli > 0,
            "peak_memory_bytes: it is 0, or over the hardware's minimum": peak_fits,
            "recovery_memory_bytes: memory was not given back": recovered,
        }
        return next((flaw for flaw, sound in holds.items() if not sound), None)


def read_benchmark(path: Path) -> Benchmark:
    value = codec.parse(codec.read_bytes(path), path)
    if (
        isinstance(value, dict)
        and value.get("schema_version") == "provider-runtime-benchmark-result-v1"
    ):
        raise BadInput(
            f"{path} is a synthetic result, which is only diagnostic and attests nothing."
        )
    return codec.validate(Benchmark, value, path)
