"""The scheduler, which decides which job runs when, and in what form.

The worker passes times in and gets decisions back. Nothing here reads a clock or does I/O, so tests
can drive the scheduler on a virtual clock. Start reading at `policy.py`.
"""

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
