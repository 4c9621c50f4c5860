"""What the controller asks of a node while it brings a model. Any order may be repeated."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Callable, Dict, List, Optional

from .._base.errors import given
from .._engine import loaders
from .._records.image import Image
from .._runtime import images, runtime
from .._store import codec, migrations, parcels
from .._store.parcels import Piece
from .._store.store import Store
from .._supervisor.containers import Engine
from . import choosing, hashes, peers
from .choosing import Wish
from .peers import Peer
from .shelf import Listing, Shelf


class Verb(Enum):
    LIST = "list"  # these two go to the host that is the source
    PACK = "pack"
    PREFERS_MISTRAL = "prefers_mistral"
    HASH = "hash"
    WANT = "want"
    TAKE = "take"
    FETCH = "fetch"
    OFFER = "offer"
    WITHDRAW = "withdraw"


@dataclass(frozen=True)
class Order:
    verb: Verb
    path: str = ""
    wish: Wish = field(default_factory=Wish)
    model: Optional[Listing] = None
    core: str = ""  # see Choice
    sizes: Dict[str, int] = field(default_factory=dict)  # of the files that it is about, by hash
    parcel: str = ""  # its path, in the task's temporary folder
    pieces: List[Piece] = field(default_factory=list)  # to put into that
    sources: Dict[str, str] = field(default_factory=dict)  # their paths, by hash
    peer: Optional[Peer] = None
    bytes_a_second: float = 0
    paths: List[str] = field(default_factory=list)
    python: Optional[str] = None
    image: Optional[Image] = None
    env: Dict[str, Any] = field(default_factory=dict)


def carry_out(order: Order, store: Store, password: str, check_mode: bool) -> dict[str, Any]:
    shelf = Shelf(store)
    verbs: dict[Verb, Callable[[], Any]] = {
        Verb.LIST: lambda: codec.encode(choosing.of_folder(order.path, order.wish, store, check_mode)),
        Verb.PACK: lambda: _pack(order),
        Verb.PREFERS_MISTRAL: lambda: _prefers_mistral(order, store, check_mode),
        Verb.HASH: lambda: hashes.for_others(store, order.paths, check_mode),
        Verb.WANT: lambda: want(shelf, given(order.model), check_mode, order.core),
        Verb.TAKE: lambda: codec.encode(shelf.take(order.parcel)),
        Verb.FETCH: lambda: _fetch(shelf, order, password),
        Verb.OFFER: lambda: codec.encode(peers.offer(shelf, given(order.peer), password)),
        Verb.WITHDRAW: lambda: peers.withdraw(shelf),
    }
    return {"answer": verbs[order.verb]()}


def _prefers_mistral(order: Order, store: Store, read_only: bool) -> bool:
    if image := order.image:
        image = images.opened(store, Engine.find(image.engine), image.ref, image.id, image.options, read_only)
    roots = runtime.observe(order.python, order.env, image)["roots"]["vllm"]
    return any(loaders.prefers_mistral(root["path"]) for root in roots[:1])


def _pack(order: Order) -> None:
    with open(order.parcel, "wb") as target:
        parcels.pack(target, order.sources, order.pieces)
        os.fchmod(target.fileno(), 0o644)  # the account that logs in fetches it, from a folder of its own


def want(shelf: Shelf, model: Listing, check_mode: bool, core: str = "") -> dict[str, Any]:
    if not check_mode and os.path.isdir(shelf.files):  # from now on, no other run collects the files that are there
        shelf.want(model, core)
    lacking = shelf.lacking(model, check_mode)
    sizes = model.sizes
    shelf.require_room(sum(sizes[sha] - arrived for sha, arrived in lacking.items()))
    if not check_mode:
        shelf.want(model, core)
    is_there = not lacking and os.path.exists(shelf.path(model))
    narrow = migrations.narrow_copy(shelf.path(model), core) if check_mode and not is_there else None
    return {"path": narrow or shelf.path(model), "lacking": lacking, "is_there": is_there or bool(narrow)}


def _fetch(shelf: Shelf, order: Order, password: str) -> dict[str, Any]:
    with shelf.receiving():
        problem = peers.fetch(shelf, given(order.peer), password, order.sizes, order.bytes_a_second)
        return {**codec.encode(shelf.finish(order.sizes)), "problem": problem}
