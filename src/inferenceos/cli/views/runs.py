"""How measurements and their verdicts are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inferenceos.cli.layout import View, plain, table
from inferenceos.measure.figures_text import METRICS, factor, number, span, times
from inferenceos.setup import changes_text
from inferenceos.units import duration_text, size_text

if TYPE_CHECKING:
    from inferenceos.measure.comparison import Comparison
    from inferenceos.measure.quality import Quality
    from inferenceos.store.tune_result import Payoff, TuneResult, Verdict
    from inferenceos.workflows.baseline import BaselineResult
    from inferenceos.workflows.candidates import Candidates
    from inferenceos.workflows.experiment import ExperimentResult


def _comparison(result: Comparison) -> View:
    yield table(
        ("", "Before", "After", "Gain"),
        (
            (label, span(each.before, unit), span(each.after, unit), times(each.gain))
            for metric, (label, unit) in METRICS.items()
            if (each := result.metrics.get(metric))
        ),
    )
    if len(result.classes) > 1:
        for name, metrics in result.classes.items():
            generation = metrics.get("generation_tokens_per_second")
            more = f", generation {times(generation.gain)}" if generation else ""
            yield plain(f"  {name:<11} request {times(metrics['request_seconds'].gain)}{more}")
    if result.is_partial:
        yield plain(f"Your setup is very slow, so only {', '.join(result.classes)} was timed.")
    yield plain(
        f"Measured in {len(result.ratios)} blocks, each reloading both setups (95% intervals).",
        "dim",
    )


def _quality(result: Quality) -> View:
    if result.baseline_broken:
        yield plain(
            "The baseline's own answers are broken: garbled, or wrong on every known question.",
            "yellow",
        )
    if not result.passed:
        yield plain(f"Quality: failed. {result.summary}", "red")
        return
    passed = sum(check.result == "passed" for check in result.checks)
    reference = "the engine's defaults" if result.against_defaults else "your current setup"
    yield plain(
        f"Quality: passed {passed} checks against {reference}, with prompts up to "
        f"{result.recall_depth:,} tokens (divergence {result.divergence or 0:.4f})."
        f"{result.stand_in_note}"
    )


_PAYOFF_ANSWERS = {
    "beneficial": "Yes.",
    "neutral": "It found no gain of 5% or more.",
    "overhead-dominant": "It was inefficient, though any confirmed gain still holds.",
    "insufficient evidence": "The timings cannot tell.",
}


def payoff(result: Payoff) -> View:
    earned = result.break_even_requests
    back = f" The time spent is repaid after {earned:,} requests." if earned else ""
    yield plain(
        f"Was the run worth its time? {_PAYOFF_ANSWERS[result.verdict]} "
        f"InferenceOS's own work took {result.overhead:.0%} of it.{back}"
    )


def verdict(result: Verdict) -> View:
    if result.comparison:
        yield plain("")
        yield plain(changes_text(result.setup.changes_from(result.comparison.before)), "bold")
        yield from _comparison(result.comparison)
    if result.against_defaults:
        yield plain(
            f"Against this engine's defaults: {times(result.against_defaults.speedup)}, "
            "with 99% confidence"
        )
    if stress := result.stress:
        basis = "measured" if stress.measured else "predicted"
        yield plain(
            f"With {stress.tokens} tokens of context full and every slot busy, the GPU has "
            f"{size_text(stress.free_bytes)} free ({basis})."
        )
    if result.sustained_gain:
        yield plain(f"Gain under sustained load: {factor(result.sustained_gain)}")
    if result.quality:
        yield from _quality(result.quality)


def tune(result: TuneResult) -> View:
    yield plain("")
    if result.steps:
        yield table(
            ("Tried", "Predicted", "Measured", ""),
            (
                (
                    changes_text(step.changes),
                    factor(step.predicted),
                    factor(step.measured),
                    result.verdict_on(step)[:80],
                )
                for step in result.steps
            ),
        )
    if result.skipped:
        yield plain(
            f"{len(result.skipped)} other settings were not tried; `inferenceos report` says why.",
            "dim",
        )
    spent = f"{duration_text(result.seconds)}, {result.loads} model loads"
    if result.speedup is None:
        reason = result.reason.rstrip(".")
        kept = " Your setup is kept." if result.setup == result.start else ""
        yield plain(f"{reason[0].upper()}{reason[1:]}.{kept} ({spent})", "bold")
        return
    if result.engine_gain:
        settings = f" From settings: {times(gain)}." if (gain := result.settings_speedup) else ""
        yield plain(f"From the engine build: {factor(result.engine_gain)}.{settings}")
    yield plain(
        f"{result.speedup.estimate:.2f} times better on {result.goal}; at least "
        f"{result.speedup.low:.2f}, with 99% confidence. ({spent})",
        "bold green",
    )
    if result.payoff:
        yield from payoff(result.payoff)
    if result.saved:
        yield plain(
            "Saved. Serve it with `inferenceos start`, or run `export` to use it elsewhere."
        )
    else:
        yield plain("Not saved, as it was not approved. To save it, run again with --yes.")


def experiment(result: ExperimentResult) -> View:
    if result.comparison:
        yield from _comparison(result.comparison)
    if result.quality:
        yield from _quality(result.quality)
    yield plain(
        f"{result.outcome.replace('_', ' ').capitalize()}: {result.reason}. Nothing was saved.",
        "bold",
    )


def baseline(result: BaselineResult) -> View:
    yield table(
        ("Class", "Tokens in/out", "Prompt/s", "Generation/s", "First token", "Request"),
        (
            (
                name,
                f"{each.prompt_tokens:.0f}/{each.generated_tokens:.0f}",
                number(each.reading_tokens_per_second),
                each.generation_tokens_per_second and number(each.generation_tokens_per_second),
                f"{each.first_token_seconds:.2f} s",
                f"{each.request_seconds:.2f} s",
            )
            for name, each in result.classes.items()
        ),
    )
    yield plain(f"Peak memory: {size_text(result.peak_memory_bytes)}.")
    yield plain(
        f"Predicted KV cache size, compared with the engine's: {result.cache_check.verdict}."
    )
    yield plain(f"Compared with the previous baseline, which this run replaces: {result.state}.")


def candidates(result: Candidates) -> View:
    yield table(
        ("Change", "Predicted", "Loads", "Risk", "Why"),
        (
            (
                changes_text(each.changes) or each.card,
                factor(each.predicted_gain),
                each.loads,
                each.risk,
                each.why,
            )
            for each in result.candidates
        ),
    )
    yield plain(f"Predicted from {result.evidence}.\n", "dim")
    yield table(("Skipped", "Why"), result.skipped.items())


VIEWS = {
    "Verdict": verdict,
    "TuneResult": tune,
    "ExperimentResult": experiment,
    "BaselineResult": baseline,
    "Candidates": candidates,
}
