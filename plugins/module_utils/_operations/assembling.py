"""An assembly in its parts."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from .._records.request import Request
from .._slot.slot import Slot
from .assembly import Assembly, assemble


@contextmanager
def assembled(request: Request, read_only: bool) -> Iterator[tuple[Slot, Assembly, None]]:
    with assemble(request, read_only) as assembly:
        yield assembly.slot, assembly, None
