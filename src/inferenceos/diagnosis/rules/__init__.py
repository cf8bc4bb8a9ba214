"""One small rule for each cause. Among equal costs, the rule that comes first here wins."""

from inferenceos.diagnosis.rules._rule import RULES, Suspicion

# isort: off
from inferenceos.diagnosis.rules import memory, gpu, requests, cpu

__all__ = ["RULES", "Suspicion", "cpu", "gpu", "memory", "requests"]
