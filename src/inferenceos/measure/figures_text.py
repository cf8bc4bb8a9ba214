"""Formats measured figures as text, for the terminal and for report pages."""

from collections.abc import Callable

from inferenceos.measure.statistics import Interval

METRICS: dict[str, tuple[str, Callable[[float], float]]] = {
    "reading_tokens_per_second": ("Prompt, tokens/s", float),
    "generation_tokens_per_second": ("Generation, tokens/s", float),
    "first_token_seconds": ("First token, ms", lambda seconds: seconds * 1000),
    "request_seconds": ("Request, ms", lambda seconds: seconds * 1000),
    "joules": ("Energy, J", float),
    "peak_memory_bytes": ("Peak memory, MiB", lambda size: size / (1 << 20)),
}


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def span(interval: Interval, unit: Callable[[float], float]) -> str:
    estimate, low, high = (
        number(unit(x)) for x in (interval.estimate, interval.low, interval.high)
    )
    return f"{estimate} ({low}-{high})"


def times(gain: Interval) -> str:
    return f"{gain.estimate:.2f}x ({gain.low:.2f}-{gain.high:.2f})"


def factor(gain: float | None) -> str:
    return "-" if gain is None else f"{gain:.2f}x"
