"""The quality gate: KL divergence under teacher forcing, and then checks of the answers."""

from inferenceos.measure.quality.checks import Check, Quality
from inferenceos.measure.quality.gate import Gate

__all__ = ["Check", "Gate", "Quality"]
