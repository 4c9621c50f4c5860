"""What every kind of step is: its keys, and how they become what a node needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable

from .keys import Record
from .sources import Sources

Body = dict[str, Any]  # a step's own keys, as a node wants them
Render = Callable[[str], str]  # the text of the template at an absolute path


class StepKind(Record, ABC):
    @abstractmethod
    def body(self, sources: Sources, render: Render) -> Body:
        """Reads every key. Problems go to `fields`, or are raised as a FleetError."""
