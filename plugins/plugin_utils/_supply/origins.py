"""Where a model comes from, as the controller sees it. An origin sends each file once for the whole fleet."""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import Any, Mapping, Protocol

from ...module_utils._base.errors import FleetError, given
from ...module_utils._model import choosing, orders
from ...module_utils._model.choosing import Choice, Choices
from ...module_utils._model.listing import Listing
from ...module_utils._model.orders import Order, Piece, Verb
from ...module_utils._model.shelf import Shelf
from ...module_utils._store import codec
from ...module_utils._store.store import Store
from .arrival import Arrival, amount
from .board import Board
from .hub import Hub
from .settings import Settings


class Line(Protocol):
    """To the host that the task runs on."""

    host: str

    def order(self, order: Order, password: str | None = None) -> Any: ...
    def prefers_mistral(self, where: Mapping[str, Any]) -> bool: ...
    def upload(self, local: str) -> str: ...
    def scratch(self, name: str) -> str: ...
    def download(self, remote: str, local: str) -> None: ...
    def say(self, text: str, color: str | None = None) -> None: ...


def _cache(*parts: str) -> Store:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Store(os.path.join(home, "fleetops-vllm", *parts))


class Origin:
    """A folder on the controller, and the interface of the others."""

    def __init__(self, settings: Settings, line: Line) -> None:
        self.settings, self.source, self.line = settings, settings.source, line
        self.board = Board(settings.key)

    def list(self) -> None:
        self.board.once("listing", self._list)

    def choose(self) -> Choice:
        """For this host. Its vLLM is looked for only if the source has two formats."""
        if self._choices.mistral:
            self.board.post("mistral", self.line.host, self.line.prefers_mistral(self.settings.vllm))
        if self._choice.problem:
            raise FleetError(self._choice.problem)
        return self._choice

    @property
    def model(self) -> Listing:
        return given(self._choice.model)

    @property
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
        model = self.model
        return path if model.single else os.path.join(path, model.name_of(sha))


class HubOrigin(Origin):
    def _list(self) -> Any:
        hub = Hub(self.settings, _cache())
        choices = hub.resolve()
        self.line.say(f"model: {hub.name} at {self.source.revision} is commit {hub.commit}")
        return {**codec.encode(choices), "commit": hub.commit}

    def file(self, sha: str) -> str:
        def download() -> str:
            name, commit = self.model.name_of(sha), self.board.read("once", "listing")["commit"]
            self.line.say(f"model: the controller gets {name} ({amount(self.model.sizes[sha])})")
            return Hub(self.settings, _cache(), commit).file(name, sha)

        return str(self.board.once(sha, download))


class HostOrigin(Origin):
    """`list` and `pull` are delegated to that host. Its files stay on the controller until every node has them."""

    def _list(self) -> Any:
        try:
            return self.line.order(Order(Verb.LIST, self.source.path, self.settings.wish))
        except FleetError as error:
            raise FleetError(f"On {self.source.host}: {error}") from error

    @property
    def _shelf(self) -> Shelf:
        return Shelf(_cache("passing", self.model.id))

    def pull(self, shas: Mapping[str, int]) -> None:
        model, shelf, limit = self.model, self._shelf, self.settings.bytes_a_second
        needed = Listing({name: file for name, file in model.files.items() if file.sha in shas})

        def send(sha: str, offset: int, size: int) -> Mapping[str, Any]:
            remote = self.line.scratch("piece")
            with self.board.paced("origin", size, limit), tempfile.NamedTemporaryFile(dir=shelf.store.folder) as local:
                self.line.order(
                    Order(Verb.READ, self._within(self.source.path, sha), piece=Piece(offset, size, remote))
                )
                self.line.download(remote, local.name)
                return orders.append(shelf, {sha: model.sizes[sha]}, Piece(offset, size, local.name))

        with self.board.turn("pull"):
            try:
                arrival = Arrival(needed, orders.want(shelf, needed, check_mode=False)["lacking"], self.line.say)
            except FleetError as error:
                raise FleetError(f"The model passes through the controller. {error}") from error
            if arrival.lacking:
                self.line.say(f"model: the controller gets {amount(arrival.remaining)} from {self.source.host}")
            arrival.in_pieces(send, self.source.host, limit)

    def file(self, sha: str) -> str:
        return os.path.join(self._shelf.files, sha)

    def close(self) -> None:
        with self.board.turn("pull"):
            if os.path.isdir(self._shelf.store.folder):
                shutil.rmtree(self._shelf.store.folder)


def origin_of(settings: Settings, line: Line) -> Origin:
    return (HubOrigin if settings.source.hub else HostOrigin if settings.source.host else Origin)(settings, line)
