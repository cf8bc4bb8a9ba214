"""How serving, its history and its checks are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inferenceos.cli.layout import View, plain, table
from inferenceos.cli.views.runs import payoff
from inferenceos.setup import changes_text
from inferenceos.units import duration_text, size_text

if TYPE_CHECKING:
    from inferenceos.serving.service import Ready
    from inferenceos.store.knowledge import Knowledge
    from inferenceos.workflows.cache import CacheCleared, CacheListing
    from inferenceos.workflows.health import Health
    from inferenceos.workflows.monitor import MonitorResult
    from inferenceos.workflows.optimize import OptimizeResult
    from inferenceos.workflows.rollback import RollbackResult
    from inferenceos.workflows.verify.verify import Verification

_LISTED = 20


def ready(result: Ready) -> View:
    kind = "the tuned setup" if result.tuned else "an untuned setup"
    yield plain(f"Serving {kind} at {result.url}/v1", "bold")
    yield plain(f"Model: {result.model}")
    yield plain(f"Key file: {result.key_file}")
    yield plain("Press Ctrl+C to stop.")


def monitor(result: MonitorResult) -> View:
    yield plain(f"Timed {result.requests} answers in {duration_text(result.seconds)}.", "bold")
    if result.generating:
        usual = f"{result.expected:.1f}" if result.expected else "unknown"
        yield plain(
            f"The last answer ran at {result.generating:.1f} tokens/s; the baseline is {usual}."
        )
    for each in result.proposals:
        yield plain(f"{changes_text(each.changes) or 'A slowdown'}: {each.outcome}. {each.reason}")
    yield from payoff(result.payoff)


def rollback(result: RollbackResult) -> View:
    changes = changes_text(result.setup.changes_from(result.undone)) or "the earlier flags"
    if not result.pace:
        yield plain(f"Nothing was changed. To go back to {changes}, run again with --yes.")
        return
    yield plain(f"Rolled back to {changes}.", "bold")
    yield plain(
        f"It generates {result.pace.decode:.1f} tokens/s. "
        f"Compared with its baseline: {result.state}."
    )
    if result.service:
        yield plain(f"The service at {result.service} now runs it.")


def optimize(result: OptimizeResult) -> View:
    yield table(
        ("Finding", "Outcome", "Gain", "Setup"),
        (
            (
                each.finding or "none",
                each.outcome,
                f"{each.speedup.estimate:.2f}x" if each.speedup else "-",
                changes_text(dict(each.setup.settings)) or "defaults",
            )
            for each in result.rounds
        ),
    )
    yield plain(f"Stopped after {duration_text(result.seconds)}: {result.reason}.", "bold")
    yield from payoff(result.payoff)
    if result.outcome == "improved" and not result.saved:
        yield plain("Only the deployment has the new setup. Pass --yes to save it for `start`.")
    yield plain(f"Deployment: {result.deployment}")


def knowledge(result: Knowledge) -> View:
    if not (result.setups or result.lessons or result.events):
        yield plain("Nothing has been tried yet. Run `inferenceos tune` to begin.")
    if result.setups:
        yield table(
            ("Saved", "Model", "Setup", "Gain", "State"),
            (
                (
                    each.at[:10],
                    f"{each.model}, {each.workload}",
                    changes_text(each.settings) or "defaults",
                    f"{each.speedup:.2f}x" if each.speedup else "-",
                    each.state,
                )
                for each in result.setups[:_LISTED]
            ),
        )
    if result.lessons:
        yield plain("")
        yield table(
            ("Tried", "Model", "Times", "Gain", "Last verdict"),
            (
                (
                    changes_text(each.changes),
                    each.model,
                    each.tries,
                    f"{each.measured:.2f}x" if each.measured else "-",
                    each.verdict[:40],
                )
                for each in result.lessons[:_LISTED]
            ),
        )
    if result.events:
        yield plain("")
        shown = ("state", "outcome", "reason", "name", "suggestion")
        yield table(
            ("When (UTC)", "Event", ""),
            (
                (
                    each.at[:19].replace("T", " "),
                    each.kind,
                    ": ".join(str(each.detail[key]) for key in shown if key in each.detail),
                )
                for each in result.events
            ),
        )


def health(result: Health) -> View:
    if result.version is None and result.healthy:
        yield plain(f"There is no store yet at {result.path}.")
        return
    yield plain(f"{result.path} is {'healthy' if result.healthy else 'damaged'}.", "bold")
    yield plain(", ".join(f"{count} {name}" for name, count in result.rows.items()))
    yield from map(plain, result.problems[:_LISTED])


def verification(result: Verification) -> View:
    yield table(
        ("Check", "", "Evidence", "Claim"),
        (
            (name * (not number), "ok" if each.passed else "FAILED", each.evidence, each.claim)
            for name, proofs in result.checks.items()
            for number, each in enumerate(proofs)
        ),
    )
    yield plain("All passed." if result.passed else "Some claims do not hold here.", "bold")


def cache_listing(result: CacheListing) -> View:
    if result.enabled_for:
        yield plain(f"The prompt cache is on for: {', '.join(result.enabled_for)}.")
    else:
        yield plain("The prompt cache is off. `inferenceos start --prompt-cache` turns it on.")
    if result.prompts:
        yield table(
            ("Model", "Holds", "Tokens", "Size", "Last used"),
            (
                (
                    each.model,
                    "a system prompt" if each.is_opening else "a conversation",
                    f"{each.tokens:,}",
                    size_text(each.size_bytes),
                    f"{each.used_at.astimezone():%Y-%m-%d %H:%M}",
                )
                for each in result.prompts[:_LISTED]
            ),
        )
    used = size_text(sum(each.size_bytes for each in result.prompts))
    yield plain(
        f"Saved prompts: {len(result.prompts):,}, in {used} of {size_text(result.max_bytes)} "
        f"({result.folder})."
    )


def cache_cleared(result: CacheCleared) -> View:
    yield plain(f"Saved prompts removed: {result.removed:,} ({size_text(result.size_bytes)}).")


VIEWS = {
    "CacheListing": cache_listing,
    "CacheCleared": cache_cleared,
    "Ready": ready,
    "MonitorResult": monitor,
    "RollbackResult": rollback,
    "OptimizeResult": optimize,
    "Knowledge": knowledge,
    "Health": health,
    "Verification": verification,
}
