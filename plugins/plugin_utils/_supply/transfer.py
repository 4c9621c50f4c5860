"""The one way in which files get to a node: by their hashes, in parcels."""

from __future__ import annotations

import base64
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple, Protocol

from ansible.errors import AnsibleConnectionFailure, AnsibleError

from ...module_utils._base import digests, durable
from ...module_utils._base.errors import FleetError
from ...module_utils._store import parcels
from ...module_utils._store.parcels import Piece, Receipt, Source
from .._base.board import Board, run_folder
from .._inputs.variables import Variables

LARGEST_PARCEL = 256 << 20  # what a lost connection may cost, and what the node's temporary folder holds at once
PARCEL_SECONDS = 4  # under a limit, so that no burst is long
PROGRESS_SECONDS = 10
CONTROLLER = "the controller"


class Line(Protocol):
    """To the host that the task runs on. An action plugin is one."""

    host: str
    task_vars: dict[str, Any]

    @property
    def variables(self) -> Variables: ...
    @property
    def check_mode(self) -> bool: ...
    def call(self, args: dict[str, Any], module: str | None = None) -> dict[str, Any]: ...
    def upload(self, local: str, name: str = "upload") -> str: ...
    def say(self, text: str, color: str | None = None) -> None: ...
    def find(self, path: str, /) -> str: ...


class Item(NamedTuple):
    name: str  # for people
    size: int


def amount(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def along(line: Line, sources: Mapping[str, Source], name: str, pieces: list[Piece] | None = None) -> str:
    """Puts one parcel where the next call finds it, and returns its path there."""
    try:
        with tempfile.NamedTemporaryFile(dir=run_folder()) as parcel:
            parcels.pack(parcel, sources, pieces)
            return line.upload(parcel.name, name)
    except AnsibleConnectionFailure:
        raise
    except AnsibleError as error:
        raise FleetError(
            "Files could not be sent, and nothing was stopped. Check the free space of Ansible's temporary folder "
            f"on the node, which ansible_remote_tmp moves. The next run goes on where this one ended.\n{error}"
        ) from error
    except OSError as error:
        raise FleetError(
            f"The controller cannot pack files in {run_folder()}, and nothing was stopped: {error}. Check those "
            "files, and the free space of that folder, which ANSIBLE_LOCAL_TEMP moves."
        ) from error


def made_once(board: Board, about: str, make: Callable[[], str], attempts: int) -> Path:
    """The parcel that one node makes for the others, under its hash. `make` returns it as that node has answered."""

    def keep() -> str:
        content = base64.b64decode(make())
        sha = digests.of_bytes(content)
        durable.write(str(board.folder / sha), content)
        return sha

    return board.folder / str(board.once(about, keep, attempts))


class Transfer:
    """Files on their way to one place. `lacking` has, by hash, how many bytes of each are there already."""

    def __init__(
        self, what: str, items: Mapping[str, Item], lacking: Mapping[str, int], say: Callable[[str], None]
    ) -> None:
        self.what, self.items, self.lacking, self.say = what, items, dict(lacking), say
        self._count, self._total, self._said = len(lacking), self.remaining, time.monotonic()

    @property
    def sizes(self) -> dict[str, int]:
        """Of the files that are lacking."""
        return {sha: item.size for sha, item in self.items.items() if sha in self.lacking}

    @property
    def remaining(self) -> int:
        return sum(size - self.lacking[sha] for sha, size in self.sizes.items())

    def note(self, asked: Mapping[str, object], receipt: Receipt) -> None:
        self.lacking = {**{sha: at for sha, at in self.lacking.items() if sha not in asked}, **receipt.lacking}
        if self.lacking and time.monotonic() - self._said >= PROGRESS_SECONDS:
            self._said, name = time.monotonic(), self.items[next(iter(self.sizes))].name
            done = f"{amount(max(self._total - self.remaining, 0))} of {amount(self._total)}"
            self.say(f"{self.what}: {done}, at file {self._count - len(self.lacking) + 1} of {self._count} ({name})")

    def to_node(
        self,
        line: Line,
        source: Callable[[str], Source],
        take: Callable[[str], Receipt],
        bytes_a_second: float = 0,
        paced: Callable[[int], ContextManager[object]] = nullcontext,
    ) -> None:
        """`source` finds a file by its hash, and `take` has the node unpack the parcel at a path."""

        def send(pieces: list[Piece]) -> Receipt:
            sources = {piece.sha: source(piece.sha) for piece in pieces}
            with paced(sum(piece.size for piece in pieces)):
                return take(along(line, sources, "parcel", pieces))

        self.in_parcels(send, CONTROLLER, bytes_a_second)

    def in_parcels(self, send: Callable[[list[Piece]], Receipt], sender: str, bytes_a_second: float) -> None:
        """A file that arrives corrupt is sent once more, since its start may be from an earlier run."""
        most, spoilt = min(int(bytes_a_second * PARCEL_SECONDS) or LARGEST_PARCEL, LARGEST_PARCEL), set()
        while self.lacking:
            pieces = list(self._next(most))
            receipt = send(pieces)
            self.note({piece.sha: piece for piece in pieces}, receipt)
            for sha in receipt.corrupt:
                if sha in spoilt:
                    raise FleetError(
                        f"{self.items[sha].name} arrived corrupt from {sender}, twice. Nothing was stopped. "
                        "Check that nothing is writing to it, and the disks at both ends. Then run again."
                    )
                spoilt.add(sha)

    def _next(self, room: int) -> Iterator[Piece]:
        for sha, total in self.sizes.items():
            size = min(total - self.lacking[sha], room)
            yield Piece(sha, self.lacking[sha], size, total)
            room -= size
            if not room:
                return
