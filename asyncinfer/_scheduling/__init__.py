"""Which slice runs when. Times go in and decisions come out: there is no clock or I/O here."""

from .costs import Costs, Form
from .queue import Task
from .scheduler import Grant, Scheduler, Wait

__all__ = ["Costs", "Form", "Grant", "Scheduler", "Task", "Wait"]
