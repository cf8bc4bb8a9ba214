"""How findings are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.padding import Padding

from inferenceos.cli.layout import View, plain, table
from inferenceos.units import size_text

if TYPE_CHECKING:
    from inferenceos.diagnosis.findings import Finding
    from inferenceos.workflows.diagnose.diagnose import Diagnosis
    from inferenceos.workflows.diagnose.external import External


def _speed_text(speed: float | None, ceiling: float | None, bound: bool = False) -> str:
    if speed is None:
        return "not measured"
    measured = f"{'under ' * bound}{speed:.1f} tokens/s"
    if ceiling is None:
        return f"{measured}; the ceiling is unknown"
    return f"{measured}, {speed / ceiling:.0%} of the predicted ceiling of {ceiling:.0f}"


def finding(each: Finding, label: str) -> View:
    cost = f"costs {each.cost:.1f}x ({each.basis})" if each.cost else "no cost was shown"
    yield plain(f"\n{label} {each.title}", "bold" if each.cost else "")
    lines = [f"{each.id}: {cost}", *(f"- {line}" for line in each.evidence), each.fix]
    yield Padding(plain("\n".join(lines)), (0, 0, 0, 3), expand=False)
    if each.command and each.cost:
        yield plain(f"   {each.command}", "cyan")


def diagnosis(result: Diagnosis) -> View:
    speeds, ceiling, usage = result.speeds, result.ceiling, result.evidence.usage
    peak, final = size_text(usage.peak_memory_bytes), size_text(usage.final_memory_bytes)
    yield table(
        (),
        [
            (
                "Generation",
                _speed_text(speeds.generating, ceiling.generating, result.evidence.timed_out),
            ),
            ("Prompt reading", _speed_text(speeds.reading, ceiling.reading)),
            ("Memory", f"peak {peak}, final {final}"),
        ],
    )
    for number, each in enumerate(result.findings, 1):
        yield from finding(each, f"{number}." if each.cost else "i.")
    if result.primary is None:
        yield Padding(plain(result.summary, "bold"), (1, 0, 0, 0), expand=False)
    if result.operations:
        total = sum(result.operations.values())
        rows = [(k, f"{v * 1000:.1f}", f"{v / total:.0%}") for k, v in result.operations.items()]
        yield table(("\nGPU operation", "\nms", "\nShare"), rows[:12])
    if (opinion := result.opinion) and opinion.advice:
        yield plain(f"\nA model's opinion, not a measurement (from {opinion.model}):", "bold")
        yield table((), [(key.capitalize(), ", ".join(value)) for key, value in opinion.advice])
    elif opinion:
        yield plain(f"\nThere is no second opinion. {opinion.problem}", "dim")
    for blind_spot in result.unseen:
        yield plain(f"Could not see {blind_spot}.", "dim")


def external(result: External) -> View:
    if result.intents:
        accepted = sum(intent.accepted for intent in result.intents)
        yield plain(f"You accepted {accepted} of {len(result.intents)} suggestions.")
    yield plain(result.diagnosis.summary, "bold")
    if result.programs:
        yield table(
            ("Program", "PID", "CPUs", "Memory", "When busy", "Share of bottleneck"),
            (
                (
                    each.name,
                    each.pid,
                    f"{each.cpus:.2f}",
                    size_text(each.memory_bytes),
                    f"{each.slowdown:.1f}x slower" if each.slowdown else "-",
                    f"{each.share:.0%}" if each.share else "none shown",
                )
                for each in result.programs
            ),
        )
    for each in result.programs:
        if each.suggestions:
            choices = "; ".join(result.suggestions[key].lower() for key in each.suggestions)
            yield plain(f"For {each.name}, you could: {choices}.")
    yield plain(
        "InferenceOS changes no other program."
        if result.suggestions
        else "No other program is shown to slow the model."
    )


VIEWS = {"Diagnosis": diagnosis, "External": external}
