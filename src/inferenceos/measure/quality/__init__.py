"""The quality gate: divergence on forced tokens, then task checks."""

from inferenceos.measure.quality.gate import Check, Gate, Quality

__all__ = ["Check", "Gate", "Quality"]
