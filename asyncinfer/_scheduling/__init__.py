"""What runs when. Times go in and decisions come out: there is no clock or I/O here."""

from .costs import Cost, SliceCosts
from .queue import Task
from .scheduler import Form, Grant, Scheduler

__all__ = ["Cost", "Form", "Grant", "Scheduler", "SliceCosts", "Task"]
