"""Calls a module that applies packs, and serves what the node needs until it has a real answer."""

from __future__ import annotations

import base64
from typing import Any, Callable, Mapping

from ansible.utils.display import Display

from ...module_utils._base.errors import FleetError
from ...module_utils._model.orders import Order, Verb
from ...module_utils._records.needs import Need, Needs
from ...module_utils._store import codec
from .._packs import checks, loader, originals, templates
from . import transfer
from .board import Board, FailedElsewhere
from .transfer import Line, amount


def read_packs(line: Line, listed: Any, render: Callable[[str], str] | None = None) -> loader.Bundle:
    bundle = loader.load(listed, line.find, render or (lambda path: templates.render(line, path)))
    for warning in bundle.warnings:
        Display().warning(warning)
    return bundle


def apply_packs(line: Line, module: str, options: Mapping[str, Any]) -> tuple[dict[str, Any], loader.Bundle]:
    """For a module whose options list the packs as a user does."""
    if "packs" not in options:
        raise FleetError("`packs` is missing. List the packs to apply, or [] to restore the originals.")
    bundle = read_packs(line, options["packs"])
    return Supplier(line, module, options, bundle).answer(), bundle


class Supplier:
    """`provide_runtime` makes the runtime that the options name."""

    def __init__(
        self,
        line: Line,
        module: str,
        options: Mapping[str, Any],
        bundle: loader.Bundle,
        provide_runtime: Callable[[], object] = dict,
    ) -> None:
        self.line, self.module, self.provide_runtime = line, module, provide_runtime
        supplied = originals.read(options.get("originals"), line.find, loader.run_folder())
        self.sources = {**supplied.sources, **bundle.sources}
        packs = [{**pack, "checks": list(map(checks.ordered, pack["checks"]))} for pack in bundle.packs]
        self.options = {**options, "packs": packs, "originals": supplied.files}
        has_shell = any(step["kind"] == "shell" for pack in bundle.packs for step in pack["steps"])
        if has_shell and len(line.task_vars.get("ansible_play_batch", ())) > 1:
            self.options["sharing"] = {"ask": True}

    def answer(self) -> dict[str, Any]:
        """Each need is served once. One that comes back is an error."""
        servers: dict[Need, Callable[[Needs], object]] = {
            Need.ENVIRONMENT: lambda needs: self.provide_runtime(),
            Need.BLOBS: self._send_blobs,
            Need.SCRIPT: self._share_scripts,
            Need.HASHES: self._share_hashes,
        }
        while isinstance(answer := self._ask(), Needs):
            if answer.what not in servers:
                raise FleetError(answer.otherwise)
            servers.pop(answer.what)(answer)
        return answer

    def _ask(self, **more: object) -> dict[str, Any] | Needs:
        try:
            answer = self.line.call({**self.options, **more}, self.module)
        except FleetError as error:  # TRANSITIONAL
            if "needs" not in error.details:
                raise
            answer = error.details
        return codec.decode(Needs, answer["needs"]) if "needs" in answer else answer

    def _send_blobs(self, needs: Needs) -> None:
        self.options["archive"] = transfer.along(self.line, {sha: self.sources[sha] for sha in needs.names}, "blobs")

    def _share_scripts(self, needs: Needs) -> None:
        """The first node to come runs the scripts. If it fails, each of the others tries for itself."""
        board = Board("scripts")
        parcel = board.folder / needs.key

        def run() -> str:
            self.line.say("runs the packs' shell scripts, for all nodes of its kind")
            answer = self._ask(sharing={"make": True})
            if not (isinstance(answer, Needs) and answer.made):
                raise FleetError("The node has changed while it was being prepared. Run again.")
            parcel.write_bytes(base64.b64decode(answer.made))
            return answer.key

        try:
            index = board.once(needs.key, run, attempts=1)
        except FailedElsewhere:
            self.options["sharing"] = None
        else:
            self.options["sharing"] = {"archive": self.line.upload(str(parcel), "results"), "index": index}

    def _share_hashes(self, needs: Needs) -> None:
        def read() -> Any:
            self.line.say(f"reading {amount(needs.size)} of the model, to know it by its content")
            place = {name: self.options[name] for name in ("state_dir",) if name in self.options}
            return self.line.call({**place, "order": codec.encode(Order(Verb.HASH, paths=needs.names))}, "model")

        self.options["model_hashes"] = Board("hashes").once(needs.key, read)["answer"]
