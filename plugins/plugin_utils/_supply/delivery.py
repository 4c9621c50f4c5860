"""One host's steps of getting a model. Each step is taken for all hosts before the next."""

from __future__ import annotations

import time
from typing import Any, Mapping

from ...module_utils._base.errors import FleetError
from ...module_utils._model.orders import Order, Verb
from ...module_utils._model.peers import Peer
from ...module_utils._store import codec
from ...module_utils._store.parcels import Receipt
from .origins import Line, origin_of
from .settings import Settings
from .transfer import CONTROLLER, Transfer, amount

MOST_NAMED = 20


class Delivery:
    def __init__(self, settings: Settings, line: Line, check_mode: bool) -> None:
        self.settings, self.line, self.check_mode = settings, line, check_mode
        self.origin = origin_of(settings, line)
        self.board, self.host = self.origin.board, line.host

    def list(self) -> dict[str, Any]:
        self.origin.look()
        return {}

    def ask(self) -> dict[str, Any]:
        choice, name = self.origin.choose(), self.settings.source.name
        model = self.origin.model
        answer = self.line.order(Order(Verb.WANT, model=model, core=choice.core))
        self.board.post("lacking", self.host, {} if self.check_mode else answer["lacking"])
        if answer["lacking"]:
            remaining = self.origin.transfer(answer["lacking"]).remaining
            self.line.say(f"model: the node lacks {amount(remaining)} of {amount(sum(model.sizes.values()))}")
        if choice.left_out:
            self.board.once(f"left out of {model.id}", lambda: self._say_left_out(choice.left_out))
        # What has no folder yet cannot be judged, and goes on like a name on a hub.
        return {
            "name": name,
            "path": f"a copy of {name}" if self.check_mode and not answer["is_there"] else answer["path"],
        }

    def _say_left_out(self, left_out: Mapping[str, str]) -> bool:
        for why in sorted(set(left_out.values())):
            names = sorted(name for name in left_out if left_out[name] == why)
            more = f", and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
            self.line.say(f"model: left out ({why}): {', '.join(names[:MOST_NAMED])}{more}")
        return True

    @property
    def _peers(self) -> str:
        """The board's topic for the nodes that offer the same files."""
        return f"peer-{self.origin.model.id}"

    def pull(self) -> dict[str, Any]:
        lacking = self.board.read("lacking", self.host)
        if lacking:
            self.origin.pull(lacking)
        return {}

    def offer(self) -> dict[str, Any]:
        """If this node has the model, and another lacks it."""
        lacking = self.board.all("lacking")
        if self.settings.peer and not lacking[self.host] and any(lacking.values()):
            try:
                peer = self.line.order(Order(Verb.OFFER, peer=self.settings.peer), self.board.password)
            except FleetError as error:
                self.line.say(f"model: this node cannot pass it on. {error}", color="yellow")
            else:
                self.board.post(self._peers, self.host, peer)
        return {}

    def send(self) -> dict[str, Any]:
        arrival = self.origin.transfer(self.board.read("lacking", self.host))
        if not arrival.lacking:
            return {"changed": False}
        if self.settings.peer:
            self._from_whoever_is_free(arrival)
        else:
            self._from_controller(arrival)
        return {"changed": True}

    def close(self) -> dict[str, Any]:
        if self.board.read(self._peers, self.host):
            self.line.order(Order(Verb.WITHDRAW))
            self.board.post(self._peers, self.host, None)
        if not (self.check_mode or any(self.board.all("lacking").values())):
            self.origin.close()
        return {}

    def _from_whoever_is_free(self, arrival: Transfer) -> None:
        """A sender serves one node at a time, which then becomes a sender too. The controller is the last resort."""
        failed: set[str] = set()
        topic = self._peers

        def peers() -> dict[str, Any]:
            return {host: peer for host, peer in self.board.all(topic).items() if peer and host not in failed}

        while arrival.lacking:
            for sender, peer in peers().items() or [(CONTROLLER, None)]:
                with self.board.turn_if_free(f"sending from {sender}") as is_free:
                    if not is_free or (peer is None and peers()):
                        continue
                    if peer is None:
                        self._from_controller(arrival)
                    elif problem := self._from_peer(arrival, sender, codec.decode(Peer, peer)):
                        self.line.say(f"model: giving up on {sender}. {problem}", color="yellow")
                        failed.add(sender)
                break
            else:
                time.sleep(0.1)

    def _from_peer(self, arrival: Transfer, sender: str, peer: Peer) -> str | None:
        """Returns why it did not work."""
        self.line.say(f"model: receiving {amount(arrival.remaining)} from {sender}")
        while arrival.lacking:
            sizes, before = arrival.sizes, arrival.lacking
            order = Order(Verb.FETCH, sizes=sizes, peer=peer, bytes_a_second=self.settings.bytes_a_second)
            answer = self.line.order(order, self.board.password)
            receipt = codec.decode(Receipt, answer)
            arrival.note(sizes, receipt)
            if receipt.corrupt:
                return f"Its {arrival.items[receipt.corrupt[0]].name} arrived corrupt."
            if arrival.lacking and (answer["problem"] or arrival.lacking == before):
                return str(answer["problem"] or "It sends nothing.")
        self._arrived()
        return None

    def _from_controller(self, arrival: Transfer) -> None:
        self.line.say(f"model: receiving {amount(arrival.remaining)} from {CONTROLLER}")
        limit = self.settings.bytes_a_second
        arrival.to_node(
            self.line,
            self.origin.file,
            lambda parcel: codec.decode(Receipt, self.line.order(Order(Verb.TAKE, parcel=parcel))),
            limit,
            lambda size: self.board.paced(CONTROLLER, size, limit),
        )
        self._arrived()

    def _arrived(self) -> None:
        """Before the sender is free again, so that the next node does not turn to the controller."""
        self.board.post("lacking", self.host, {})
        self.offer()
