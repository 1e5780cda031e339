"""Tracks whether the machine is too busy for idle priority, and who keeps it busy.

Work at idle priority gets almost no CPU while other threads want every core. Inference then has to
run at normal priority, and does so until the machine has idle time again.
"""

from typing import NamedTuple


class Usage(NamedTuple):
    """How the CPU was used over the last measuring interval, in numbers of cores."""

    idle: float
    spare: float
    """The cores available to inference: those that were idle plus those that it used."""
    others: float
    """What programs other than the host and its worker used."""


class Crowding:
    """Whether other programs (`by_others`) or the host itself (`by_host`) fill the machine."""

    def __init__(self, cores: int) -> None:
        self.usage = Usage(cores, cores, 0.0)
        self.by_others = self.by_host = False

    @property
    def starves_idle_work(self) -> bool:
        return self.by_others or self.by_host

    def observe(self, usage: Usage) -> None:
        idle, spare, others = self.usage = usage
        if self.by_others:
            # At normal priority inference takes cores from the other programs, which makes more
            # seem spare. So ending the crowded state takes stronger evidence than starting it.
            self.by_others = others >= 0.25 and (idle < 0.1 or spare < 1.5)
        else:
            self.by_others = others >= 0.5 and spare < 0.9
        is_full = idle < 0.1 if self.by_host else spare < 0.05
        self.by_host = is_full and not self.by_others
