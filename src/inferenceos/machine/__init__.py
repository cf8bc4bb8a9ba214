"""Hardware facts and live readings."""

from inferenceos.machine.facts import Machine, assumed_power_source, describe_machine
from inferenceos.machine.gpus import Gpu
from inferenceos.machine.host import host

__all__ = ["Gpu", "Machine", "assumed_power_source", "describe_machine", "host"]
