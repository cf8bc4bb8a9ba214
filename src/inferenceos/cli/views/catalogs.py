"""How catalogs, selections and their evidence are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inferenceos.cli.layout import View, plain, table
from inferenceos.units import size_text

if TYPE_CHECKING:
    from inferenceos.catalog.check import CatalogSummary
    from inferenceos.catalog.select import Selection
    from inferenceos.workflows.catalog.benchmark import BenchmarkResult


def summary(result: CatalogSummary) -> View:
    yield plain(f"{result.path}: {result.action}.", "bold")
    yield plain(f"Profiles: {len(result.profiles)}. Digest: {result.catalog_digest}")
    if lacking := result.lacking_documents:
        yield plain(
            f"{len(lacking)} of them cannot be activated: files are missing from documents/.",
            "yellow",
        )


def selection(result: Selection) -> View:
    why, tuning = result.explanation, result.effective.tuning
    yield plain(f"Selected {why.selected_profile_id}", "bold")
    yield table(
        (),
        [
            ("Backend", why.selected_backend_id),
            ("Basis", why.basis + ", as the overrides require" * why.forced),
            ("Context", tuning.context_tokens),
            ("Memory", size_text(result.effective.memory_budget_bytes)),
        ],
    )
    if why.passed_over:
        yield table(("\nNot selected", "\nWhy"), why.passed_over.items())


def benchmark(result: BenchmarkResult) -> View:
    run = result.benchmark
    yield plain(
        f"{run.median_tokens_per_second_milli / 1000:.1f} tokens/s over {run.requests} requests; "
        f"peak {size_text(run.peak_memory_bytes)}. "
        f"{'Attested' if run.attested else 'Only diagnostic'}.",
        "bold",
    )
    yield from map(plain, run.mismatches)
    yield plain(f"Evidence: {result.evidence}")


VIEWS = {"CatalogSummary": summary, "Selection": selection, "BenchmarkResult": benchmark}
