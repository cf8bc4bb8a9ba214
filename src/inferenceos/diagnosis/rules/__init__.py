"""The diagnosis rules, one per cause. The import order here breaks ties between equal costs."""

from inferenceos.diagnosis.rules._rule import RULES, Suspicion

# isort: off
from inferenceos.diagnosis.rules import memory, gpu, requests, cpu

__all__ = ["RULES", "Suspicion", "cpu", "gpu", "memory", "requests"]
