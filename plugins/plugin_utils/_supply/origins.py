"""Where a model comes from, as the controller sees it. An origin sends each file once for the whole fleet."""

from __future__ import annotations

import os
import shutil
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Dict, Mapping, Optional, Protocol

from ansible.module_utils.common import validation

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError, given
from ...module_utils._engine import argv
from ...module_utils._model import choosing, orders
from ...module_utils._model.choosing import Choice, Choices, Wish
from ...module_utils._model.orders import Order, Verb
from ...module_utils._model.peers import Peer
from ...module_utils._model.shelf import Listing, Shelf
from ...module_utils._slot import secrets
from ...module_utils._store import codec
from ...module_utils._store.parcels import Piece, Receipt
from ...module_utils._store.store import Store
from .._inputs import command as options
from . import transfer
from .board import Board
from .hub import Hub
from .transfer import Item, Transfer, amount

_FORMS = ({"hub", "revision", "endpoint"}, {"controller"}, {"host", "path"})
_LOADING = ("load-format", "model-loader-extra-config", "tokenizer", "skip-tokenizer-init", "hf-config-path")


@dataclass(frozen=True)
class Source:
    hub: str = ""
    revision: str = "main"
    endpoint: Optional[str] = None
    controller: str = ""
    host: str = ""
    path: str = ""

    @property
    def name(self) -> str:
        return self.hub or self.controller or self.path


@dataclass(frozen=True)
class Settings:
    source: Source
    wish: Wish
    vllm: Dict[str, Any]  # python, env and runtime, which say where the node's vLLM is
    bytes_a_second: float  # 0 for no limit
    peer: Optional[Peer]  # where this node serves the others, if they may pass files on
    token: Optional[str] = field(repr=False)

    @property
    def key(self) -> str:
        """Equal for hosts that need the same files."""
        return digests.of_value([vars(self.source), vars(self.wish)])


def read(given: Mapping[str, Any]) -> Settings:
    try:
        return _read(given)
    except TypeError as error:
        raise FleetError(f"vllm_model_source, or a variable that goes with it, is wrong: {error}.") from error


def _read(given: Mapping[str, Any]) -> Settings:
    names = ("command", "model", "args", "python", "env", "runtime")
    served = options.for_probe({name: given.get(name) or None for name in names})[0]
    if served["model"]:
        variable = "vllm_model" if given["model"] else "vllm_command"
        raise FleetError(f"vllm_model_source names the model, and so does {variable}. Keep one.")
    flags = argv.normalise(validation.check_type_dict(served["args"] or {}))
    loading = {name: value for name in _LOADING if (value := argv.value_of(flags, name)) is not None}
    bandwidth, port = validation.check_type_float(given["bandwidth"]), validation.check_type_int(given["peer_port"])
    if not (bandwidth == 0 or 0.001 <= bandwidth < 1e9):
        raise FleetError(f"vllm_model_bandwidth is {bandwidth:g}. Give MiB a second, or 0 for no limit.")
    if not 0 <= port < 65536:
        raise FleetError(f"vllm_model_peer_port is {port}. Give a number up to 65535, or 0 for any.")
    env = validation.check_type_dict(served["env"] or {})
    hidden = secrets.among(env)
    served["env"] = {name: value for name, value in env.items() if name not in hidden}
    secret_env = {**hidden, **given["secret_env"]} if isinstance(given["secret_env"], Mapping) else hidden
    source = dict(validation.check_type_dict(given["source"]))
    include, exclude = (_patterns(name, source.pop(name, None)) for name in ("include", "exclude"))
    return Settings(
        _source(source),
        Wish(loading, include, exclude),
        {name: served[name] for name in ("python", "env", "runtime") if served[name]},
        bandwidth * 2**20,
        Peer(str(given["peer_address"]), port) if validation.check_type_bool(given["peers"]) else None,
        str(secret_env.get("HF_TOKEN") or "").strip() or None,
    )


def _patterns(name: str, given: object) -> list[str]:
    patterns = given if isinstance(given, list) else [] if given is None else [given]
    if not all(isinstance(each, str) and each and not os.path.isabs(each) for each in patterns):
        raise FleetError(
            f"vllm_model_source has {name}: {given!r}. Give a list of names or patterns within the model's folder, "
            'such as ["audio", "*.onnx"].'
        )
    return list(map(str, patterns))


def _source(given: Mapping[str, Any]) -> Source:
    if not ("hub" in given and set(given) <= _FORMS[0]) and set(given) not in _FORMS:
        raise FleetError(
            f"vllm_model_source has {', '.join(map(str, given))}. Give {{hub: NAME}}, with a `revision` and an "
            "`endpoint` if you like, or {controller: PATH}, or {host: NAME, path: PATH}. Each takes `include` and "
            "`exclude` too."
        )
    for name, value in given.items():
        if not (isinstance(value, str) and value):  # YAML reads a short commit such as 0123456 as a number
            raise FleetError(f"vllm_model_source has {name}: {value!r}. Give a text, in quotes.")
        if name in ("controller", "path") and not os.path.isabs(value):
            raise FleetError(f"vllm_model_source has {name}: {value}. Give the whole path, starting with /.")
    return Source(**{str(name): str(value) for name, value in given.items()})


class Line(transfer.Line, Protocol):
    def order(self, order: Order, password: str | None = None) -> Any: ...
    def prefers_mistral(self, where: Mapping[str, Any]) -> bool: ...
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
            self.board.post("mistral", self.line.host, self.line.prefers_mistral(self.settings.vllm))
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
