"""The quality gate: KL divergence under teacher forcing, and then task checks."""

from inferenceos.measure.quality.checks import Check, Quality
from inferenceos.measure.quality.gate import Gate

__all__ = ["Check", "Gate", "Quality"]
