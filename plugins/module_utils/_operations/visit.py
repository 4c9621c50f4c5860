"""One call of a run to a node. Every operation takes this first, and may be repeated after a lost connection."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Iterator, Mapping, TypeVar, cast

from .._base import detached
from .._base.errors import FleetError
from .._records.calls import Said
from .._slot import holder
from .._slot.holder import Run
from .._slot.slot import Slot
from .._store import codec
from .._store.store import Store
from .._verify.snapshot import Patience

_T = TypeVar("_T")


@dataclass
class Visit:
    store: Store
    run: Run
    patience: Patience
    secrets: Mapping[str, str]  # today's, which need not be those of the server
    check_mode: bool = False
    said: Said = field(default_factory=Said)

    @contextmanager
    def slot(self) -> Iterator[Slot]:
        """Locked, unless another run holds the node."""
        with Slot.locked(self.store, self.check_mode) as slot:
            if not self.check_mode:
                holder.refuse_if_held(self.store, self.run)
            yield slot

    def take(self) -> None:
        holder.take(self.store, self.run)

    def attending(self) -> ContextManager[None]:
        return holder.attending(self.store, self.run)

    def answer(self, work: Callable[[], object]) -> dict[str, Any]:
        """As JSON, with what was said. An error carries that too."""
        try:
            return {"answer": codec.encode(work()), "said": codec.encode(self.said)}
        except FleetError as error:
            error.details.setdefault("said", codec.encode(self.said))
            raise

    def outliving(self, kind: type[_T], work: Callable[[], _T]) -> _T:
        """For work that must not end with the connection."""
        result = detached.run(lambda: self.answer(work))
        self.said = codec.decode(Said, result["said"])
        return decoded(kind, result["answer"])


def decoded(kind: type[_T], answer: Any) -> _T:
    """An operation may also answer nothing."""
    return cast(_T, None) if answer is None else codec.decode(kind, answer)
