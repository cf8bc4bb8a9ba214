"""The quality gate: KL divergence under teacher forcing, and then task checks."""

from inferenceos.measure.quality.gate import Check, Gate, Quality

__all__ = ["Check", "Gate", "Quality"]
