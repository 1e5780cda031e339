"""What runs when. Times go in and decisions come out: there is no clock or I/O here."""

from .costs import Cost, SliceCosts
from .cpu import CpuPolicy
from .crowding import Crowding, Usage
from .frames import Mark
from .gpu import GpuPolicy
from .policy import Form, Grant, Policy
from .queue import Task, TaskPhase

__all__ = [
    "Cost",
    "CpuPolicy",
    "Crowding",
    "Form",
    "GpuPolicy",
    "Grant",
    "Mark",
    "Policy",
    "SliceCosts",
    "Task",
    "TaskPhase",
    "Usage",
]
