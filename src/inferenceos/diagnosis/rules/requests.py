"""Rules about the requests, and how the server handles them."""

from inferenceos.diagnosis.evidence import LARGE_GAP, SIGNIFICANT_COST, Evidence, Reuse
from inferenceos.diagnosis.rules._rule import Suspicion, rule

_WASTED_SHARE = 0.3
_RELOAD_SECONDS = 0.5
_LONG_PROMPT = 512


def _wasted_tokens(reuse: Reuse) -> float:
    new = reuse.prompt_tokens * (1 - reuse.shared)
    reread = reuse.reread_tokens
    return (reuse.prompt_tokens * (1 - reuse.prefix) if reread is None else reread) - new


@rule("Text that the model has read is read again on every turn")
def prompt_cache_misses(evidence: Evidence) -> Suspicion | None:
    missed = [r for r in evidence.reuse if _wasted_tokens(r) >= _WASTED_SHARE * r.prompt_tokens]
    if not (worst := max(missed, key=lambda reuse: reuse.users_own, default=None)):
        return None
    wasted = _wasted_tokens(worst)
    reading, generating, cost = evidence.speeds.reading, evidence.speeds.generating, None
    if reading and generating:
        needed = worst.prompt_tokens * (1 - worst.shared) / reading
        cost = 1 + wasted / reading / (needed + worst.answer_tokens / generating)
    verb = "would be" if worst.reread_tokens is None else "were"
    waste = f"{wasted:.0f} of a request's {worst.prompt_tokens} tokens {verb} read again"
    if worst.shared - worst.prefix >= _WASTED_SHARE:
        return Suspicion(
            (
                waste,
                f"{worst.shared:.0%} repeats the last, but it differs after {worst.prefix:.0%}",
            ),
            "In the client, move whatever changes, such as the time, to the end of the prompt.",
            cost=cost,
            command=None,
        )
    model = evidence.model
    if model and model.windowed:
        cause = "a sliding window cannot be rewound"
    elif model and model.recurrent:
        cause = "recurrent state cannot be rewound"
    else:
        cause = "the engine did not keep the earlier turn"
    return Suspicion(
        (waste, cause),
        "Turn the prompt cache on, with the full window or more checkpoints if the model has them.",
        relief={"full_window": True} if model and model.windowed else None,
        cost=cost,
        command=("tune", "--workload", "agent"),
    )


def _slowdown_at_depth(evidence: Evidence) -> float:
    short, long = (
        evidence.short_speeds and evidence.short_speeds.generating,
        evidence.speeds.generating,
    )
    return short / long if short and long and (evidence.depth or 0) >= _LONG_PROMPT else 1.0


@rule("Attention over the workload's long prompts slows generation")
def long_prompts(evidence: Evidence) -> Suspicion | None:
    if (slowdown := _slowdown_at_depth(evidence)) < SIGNIFICANT_COST:
        return None
    return Suspicion(
        (
            f"it generates {evidence.speeds.generating:.1f} tokens/s after a prompt of "
            f"{evidence.depth} tokens, and {evidence.plain_speeds.generating:.1f} after a "
            "short one",
        ),
        "Tune for this workload, which tries flash attention, the KV cache's type and "
        "speculation at that depth. A client that trims its history helps too.",
        cost=slowdown,
        cost_is_measured=True,
    )


@rule("Speculation costs more than it saves")
def speculation_losing(evidence: Evidence) -> Suspicion | None:
    if not (drafted := sum(reply.drafted for reply in evidence.replies)):
        return None
    accepted = sum(reply.accepted for reply in evidence.replies)
    # Draft acceptance alone does not show a loss. That takes a control run or a large gap.
    if not evidence.can_reload and (evidence.gap or 0) < LARGE_GAP:
        return None
    return Suspicion(
        (f"{accepted} of {drafted} drafted tokens were accepted",),
        "Turn speculation off, or let a tune size it for your requests.",
        remedy=dict.fromkeys(("draft", "ngram", "draft_heads")),
        explains=5,
    )


@rule("The model is loaded again between requests")
def model_reloads(evidence: Evidence) -> Suspicion | None:
    reloads = [r.load_seconds for r in evidence.replies[1:] if r.load_seconds > _RELOAD_SECONDS]
    if not reloads:
        return None
    whole = sum(reply.seconds for reply in evidence.replies[1:])
    return Suspicion(
        (f"{len(reloads)} warm requests waited {sum(reloads):.1f} s for a load",),
        "Have every client send the same load options and model, and a keep-alive above 0.",
        cost=whole / max(whole - sum(reloads), 0.01),
        command=None,
    )
