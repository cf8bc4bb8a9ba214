"""Builds the content of a tune's report. `page.py` lays it out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from inferenceos.measure.comparison import Comparison
from inferenceos.measure.figures_text import METRICS, factor, span, times
from inferenceos.measure.trial import Trial
from inferenceos.setup import ENGINE, Changes, changes_text
from inferenceos.store import Step, Subject
from inferenceos.store.tune_result import TuneResult
from inferenceos.units import duration_text, size_text


class Section(NamedTuple):
    title: str
    note: str
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    bars: Sequence[float | None] = ()
    """One value for each row, drawn to a common scale."""
    mark: float | None = None
    """The value on that scale at which a reference line is drawn, such as a gain of 1."""


def headline(result: TuneResult) -> str:
    if gain := result.speedup:
        return (
            f"{gain.estimate:.2f} times better on {result.goal}; at least {gain.low:.2f}, "
            "with 99% confidence."
        )
    return f"The setup was kept: {result.reason.rstrip('.')}."


def sections(result: TuneResult, subject: Subject, trials: Sequence[Trial]) -> Iterator[Section]:
    verdict = result.verdicts[-1] if result.verdicts else None
    facts = {
        "Change": _short(result.setup.changes_from(result.start)) or "none",
        "Saved": "yes" if result.saved else "no",
        "Workload": f"{PurePath(result.workload).name}, at a context of {subject.context}",
        "Tune": f"{duration_text(result.seconds)}, {result.loads} loads",
        **({"Net benefit": result.payoff.verdict} if result.payoff else {}),
        **{trait[0].upper() + trait[1:]: value for trait, value in subject.machine.items()},
    }
    yield Section("The run", "", (), list(facts.items()))
    if verdict and verdict.comparison:
        yield from _comparison(verdict.comparison, kept=result.speedup is not None)
    kept_steps = list(filter(result.has_kept, result.steps))
    yield Section(
        "What each change gave",
        "Each gain is from the search's short trials, relative to the best setup before it."
        if kept_steps
        else "No change was kept.",
        ("Change", "Why", "Predicted", "Measured"),
        [(_short(s.changes), _why(s), factor(s.predicted), factor(s.measured)) for s in kept_steps],
        [step.measured for step in kept_steps],
        mark=1,
    )
    yield _limit(result)
    yield _memory(result, trials)
    rejected = [
        (_short(s.changes), factor(s.measured), result.verdict_on(s))
        for s in result.steps
        if s not in kept_steps
    ]
    rejected += [
        (
            _short(v.setup.changes_from(result.start)),
            factor(v.comparison.speedup.estimate if v.comparison else None),
            v.reason,
        )
        for v in result.verdicts
        if v.outcome != "improved"
    ]
    note = "" if rejected else "Nothing that was tried was rejected."
    yield Section("What was rejected", note, ("Change", "Measured", "Why"), rejected)
    if verdict and (quality := verdict.quality):
        yield Section(
            "Quality",
            f"{'Passed' if quality.passed else 'Failed'}. The checks compared {quality.positions} "
            f"token positions, with prompts up to {quality.recall_depth} tokens."
            f"{quality.stand_in_note}",
            ("Check", "Result", "Detail"),
            [(check.name, check.result, check.detail) for check in quality.checks],
        )
    else:
        yield Section("Quality", "No change reached the quality gate.")
    by_reason: dict[str, list[str]] = {}
    for card, reason in result.skipped.items():
        by_reason.setdefault(reason, []).append(card)
    skipped = [(", ".join(cards), reason) for reason, cards in by_reason.items()]
    yield Section("What was not tried", "", ("Cards", "Why"), skipped)


def _comparison(found: Comparison, kept: bool) -> Iterator[Section]:
    shown = [(*METRICS[key], found.metrics[key]) for key in METRICS if key in found.metrics]
    yield Section(
        "Before and after" if kept else "The last finalist, which was not kept",
        "Measured on prompts that the search never saw. Brackets are 95% intervals.",
        ("", "Before", "After", "Gain"),
        [
            (name, span(c.before, unit), span(c.after, unit), times(c.gain))
            for name, unit, c in shown
        ],
        [contrast.gain.estimate for *_, contrast in shown],
        mark=1,
    )
    gains = {name: metrics["request_seconds"].gain for name, metrics in found.classes.items()}
    rows = [(name, times(gain)) for name, gain in gains.items()]
    bars = [gain.estimate for gain in gains.values()]
    yield Section("By class of request", "", ("Class", "Gain"), rows, bars, mark=1)
    yield Section(
        "The paired runs",
        "Each block loads both setups afresh, and the order alternates.",
        ("Block", "Gain"),
        [(str(number), factor(ratio)) for number, ratio in enumerate(found.ratios, 1)],
        found.ratios,
        mark=1,
    )


def _limit(result: TuneResult) -> Section:
    title, share = "Distance to the machine's limit", result.bandwidth_share
    if share is None:
        return Section(
            title, "Unknown: only the host's bandwidth is measured, for a model on the CPU."
        )
    shares = {"Plain generation": share}
    found = result.verdicts[-1].comparison if result.speedup else None
    if found and (speed := found.metrics.get("generation_tokens_per_second")):
        same_engine = found.before.engine == found.after.engine
        shares |= {"Tuned": share * speed.gain.estimate} if same_engine else {}
    return Section(
        title,
        "Without speculation, each token reads the weights once, so 100% is this machine's "
        "measured memory bandwidth. Only speculation can exceed it.",
        ("", "Of the limit"),
        [(name, f"{value:.0%}") for name, value in shares.items()],
        list(shares.values()),
        mark=1,
    )


def _memory(result: TuneResult, trials: Sequence[Trial]) -> Section:
    sides = []
    for setup in (result.start, result.setup):
        sizes: Counter[str] = Counter()
        if trial := next((t for t in reversed(trials) if t.setup == setup and not t.failure), None):
            for each in trial.loaded.buffers:
                owner = " of the draft" if each.draft else ""
                place = "host" if each.on_host else each.place
                sizes[f"{each.use.capitalize()}{owner}, {place}"] += each.size_bytes
            sizes["Peak resident, host"] = trial.peak_memory_bytes or 0
        sides.append(sizes)
    names = sorted(sides[0] | sides[1], key=lambda name: (name.startswith("Peak"), name))
    return Section(
        "Where memory went",
        "Buffers are from the engine's log.",
        ("", "Before", "After"),
        [(name, *(size_text(s[name]) if s[name] else "-" for s in sides)) for name in names],
        [sides[1][name] for name in names],
    )


def _why(step: Step) -> str:
    return "another engine build" if ENGINE in step.changes else step.why


def _short(changes: Changes) -> str:
    """Describe the changes with shortened paths, since a full path can identify the user."""
    paths = {key: value for key, value in changes.items() if key in (ENGINE, "draft") and value}
    short = {key: "/".join(PurePath(str(value)).parts[-2:]) for key, value in paths.items()}
    return changes_text({**changes, **short})
