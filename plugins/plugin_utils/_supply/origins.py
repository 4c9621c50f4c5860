"""Where a model comes from, as the controller sees it. An origin sends each file once for the whole fleet."""

from __future__ import annotations

import os
import shutil
import tempfile
from functools import cached_property
from typing import Any, Mapping, Protocol

from ...module_utils._base.errors import FleetError, given
from ...module_utils._model import choosing, orders
from ...module_utils._model.choosing import Choice, Choices
from ...module_utils._model.orders import Order, Verb
from ...module_utils._model.shelf import Listing, Shelf
from ...module_utils._store import codec
from ...module_utils._store.parcels import Piece, Receipt
from ...module_utils._store.store import Store
from .._base.board import Board
from . import transfer
from .hub import Hub
from .settings import Settings
from .transfer import Item, Transfer, amount


class Line(transfer.Line, Protocol):
    def order(self, order: Order, password: str | None = None) -> Any: ...
    def prefers_mistral(self) -> bool: ...
    def scratch(self, name: str) -> str: ...
    def download(self, remote: str, local: str) -> None: ...


def _cache(*parts: str) -> Store:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Store(os.path.join(home, "fleetops-vllm", *parts))


class Origin:
    """A folder on the controller, and the interface of the others."""

    def __init__(self, settings: Settings, line: Line) -> None:
        self.settings, self.source, self.line = settings, settings.source, line
        self.board = Board(settings.key)

    def look(self) -> None:
        self.board.once("listing", self._list)

    def choose(self) -> Choice:
        """For this host. Its vLLM is looked for only if the source has two formats."""
        if self._choices.mistral:
            self.board.post("mistral", self.line.host, self.line.prefers_mistral())
        if self._choice.problem:
            raise FleetError(self._choice.problem)
        return self._choice

    def transfer(self, lacking: Mapping[str, int]) -> Transfer:
        return Transfer("model", self._items, lacking, self.line.say)

    @cached_property
    def _items(self) -> dict[str, Item]:
        return {file.sha: Item(name, file.size) for name, file in self.model.files.items()}

    @cached_property
    def model(self) -> Listing:
        return given(self._choice.model)

    @cached_property
    def _choices(self) -> Choices:
        return codec.decode(Choices, self.board.read("once", "listing"))

    @property
    def _choice(self) -> Choice:
        return given(self._choices.mistral) if self.board.read("mistral", self.line.host) else self._choices.usual

    def _list(self) -> Any:
        return codec.encode(choosing.of_folder(self.source.controller, self.settings.wish, _cache(), read_only=False))

    def pull(self, shas: Mapping[str, int]) -> None:
        """Gets what `file` cannot get by itself."""

    def file(self, sha: str) -> str:
        """Its path on the controller."""
        return self._within(self.source.controller, sha)

    def close(self) -> None:
        """No node lacks anything any more."""

    def _within(self, path: str, sha: str) -> str:
        return path if self.model.single else os.path.join(path, self._items[sha].name)


class HubOrigin(Origin):
    def _list(self) -> Any:
        hub = Hub(self.settings, _cache())
        choices = hub.resolve()
        self.line.say(f"model: {hub.name} at {self.source.revision} is commit {hub.commit}")
        return {**codec.encode(choices), "commit": hub.commit}

    @cached_property
    def _hub(self) -> Hub:
        return Hub(self.settings, _cache(), self.board.read("once", "listing")["commit"])

    def file(self, sha: str) -> str:
        def download() -> str:
            name, size = self._items[sha]
            self.line.say(f"model: the controller gets {name} ({amount(size)})")
            return self._hub.file(name, sha)

        return str(self.board.once(sha, download))


class HostOrigin(Origin):
    """`list` and `pull` are delegated to that host. Its files stay on the controller until every node has them."""

    def _list(self) -> Any:
        try:
            return self.line.order(Order(Verb.LIST, self.source.path, self.settings.wish))
        except FleetError as error:
            raise FleetError(f"On {self.source.host}: {error}") from error

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf(_cache("passing", self.model.id))

    def pull(self, shas: Mapping[str, int]) -> None:
        shelf, limit = self._shelf, self.settings.bytes_a_second
        needed = Listing({name: file for name, file in self.model.files.items() if file.sha in shas})

        def send(pieces: list[Piece]) -> Receipt:
            remote, size = self.line.scratch("parcel"), sum(piece.size for piece in pieces)
            sources = {piece.sha: self._within(self.source.path, piece.sha) for piece in pieces}
            with self.board.paced("origin", size, limit), tempfile.NamedTemporaryFile(dir=shelf.store.folder) as local:
                self.line.order(Order(Verb.PACK, parcel=remote, pieces=pieces, sources=sources))
                self.line.download(remote, local.name)
                return shelf.take(local.name)

        with self.board.turn("pull"):
            try:
                arrival = self.transfer(orders.want(shelf, needed, check_mode=False)["lacking"])
            except FleetError as error:
                raise FleetError(f"The model passes through the controller. {error}") from error
            if arrival.lacking:
                self.line.say(f"model: the controller gets {amount(arrival.remaining)} from {self.source.host}")
            arrival.in_parcels(send, self.source.host, limit)

    def file(self, sha: str) -> str:
        return os.path.join(self._shelf.files, sha)

    def close(self) -> None:
        with self.board.turn("pull"):
            if os.path.isdir(self._shelf.store.folder):
                shutil.rmtree(self._shelf.store.folder)


def origin_of(settings: Settings, line: Line) -> Origin:
    return (HubOrigin if settings.source.hub else HostOrigin if settings.source.host else Origin)(settings, line)
