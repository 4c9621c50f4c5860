"""Asks a node to stage or apply packs, and serves what it needs until it has a real answer."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Mapping, cast

from ansible.utils.display import Display

from ...module_utils._base.errors import FleetError
from ...module_utils._model.orders import Order, Verb
from ...module_utils._operations.stage import Answer
from ...module_utils._records.needs import Need, Needs
from ...module_utils._records.request import Request
from ...module_utils._store import codec
from .._base.board import Board, FailedElsewhere
from .._inputs import libraries
from .._packs import checks, loader, originals, refs, templates
from . import runtimes, transfer
from .transfer import Line, amount


def stage(line: Line, request: Request, **options: object) -> Answer:
    """`options` are the stage module's others: run, patience and secrets."""
    if request.server:  # verify needs it, and by then the old server has stopped
        libraries.require("jmespath")
    packs, payloads = refs.choose(
        request.packs, line.variables["vllm_payload_ref"], line.variables["vllm_payload_commits"]
    )
    runtime = runtimes.of(line, request.runtime, request.state_dir, request.interpreter)
    forbidden = [*checks.catalogue()["forbid_log"], *request.forbid_log]
    encoded = codec.encode(replace(request, checks=checks.resolve(request.checks), forbid_log=forbidden))

    def render(path: str) -> str:
        """Staging probes the node itself. A template that reads the facts needs them one call earlier."""
        if "vllm_probe" not in line.task_vars and b"vllm_probe" in Path(path).read_bytes():
            probe = {"python": request.interpreter, "env": request.env, **runtime.provide().place}
            line.task_vars["vllm_probe"] = line.call(probe, "node_info")
            cast(Any, line)._templar.available_variables = line.task_vars
        return templates.render(line, path)

    def ask(supplied: Mapping[str, Any]) -> dict[str, Any]:
        whole = {**encoded, **supplied, "runtime": runtime.for_node}
        return line.call(
            {**options, **runtime.secret_options, "state_dir": request.state_dir, "request": whole}, "stage"
        )

    bundle = _read_packs(line, packs, render)
    supplier = _Supplier(line, ask, bundle, request.originals, request.state_dir, runtime.provide)
    answer = codec.decode(Answer, supplier.answer())
    if not runtime.is_the_fleets(answer):
        answer = codec.decode(Answer, supplier.answer())
    for warning in answer.not_taken:
        Display().warning(f"[{line.host}] {warning}")
    return replace(answer, prepared=replace(answer.prepared, payloads=refs.seen(payloads, bundle.listed)))


def apply_packs(line: Line, module: str, options: Mapping[str, Any]) -> tuple[dict[str, Any], loader.Bundle]:
    """For a module whose options list the packs as a user does."""
    if "packs" not in options:
        raise FleetError("`packs` is missing. List the packs to apply, or [] to restore the originals.")
    bundle = _read_packs(line, options["packs"], lambda path: templates.render(line, path))
    supplier = _Supplier(line, lambda more: line.call({**options, **more}, module), bundle, options.get("originals"))
    return supplier.answer(), bundle


def _read_packs(line: Line, listed: Any, render: Callable[[str], str]) -> loader.Bundle:
    bundle = loader.load(listed, line.find, render)
    for warning in bundle.warnings:
        Display().warning(warning)
    return bundle


class _Supplier:
    """`call` asks the node, with what has been supplied so far."""

    def __init__(
        self,
        line: Line,
        call: Callable[[Mapping[str, Any]], dict[str, Any]],
        bundle: loader.Bundle,
        given_originals: object,
        state_dir: str | None = None,
        provide_runtime: Callable[[], object] = dict,
    ) -> None:
        self.line, self.call, self.state_dir, self.provide_runtime = line, call, state_dir, provide_runtime
        found = originals.read(given_originals, line.find)
        self.sources = {**found.sources, **bundle.sources}
        packs = [{**pack, "checks": list(map(checks.ordered, pack["checks"]))} for pack in bundle.packs]
        self.supplied: dict[str, Any] = {"packs": packs, "originals": found.files}
        has_shell = any(step["kind"] == "shell" for pack in bundle.packs for step in pack["steps"])
        if has_shell and len(line.task_vars.get("ansible_play_batch", ())) > 1:
            self.supplied["sharing"] = {"ask": True}

    def answer(self) -> dict[str, Any]:
        """Each need is served once. One that comes back is an error."""
        servers: dict[Need, Callable[[Needs], object]] = {
            Need.RUNTIME: lambda needs: self.provide_runtime(),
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
        answer = self.call({**self.supplied, **more})
        return codec.decode(Needs, answer["needs"]) if "needs" in answer else answer

    def _send_blobs(self, needs: Needs) -> None:
        self.supplied["archive"] = transfer.along(self.line, {sha: self.sources[sha] for sha in needs.names}, "blobs")

    def _share_scripts(self, needs: Needs) -> None:
        """The first node to come runs the scripts. If it fails, each of the others tries for itself."""

        def run() -> str:
            self.line.say("runs the packs' shell scripts, for all nodes of its kind")
            answer = self._ask(sharing={"make": True})
            if not (isinstance(answer, Needs) and answer.made):
                raise FleetError("The node has changed while it was being prepared. Run again.")
            return answer.made

        try:
            parcel = transfer.made_once(Board("scripts"), needs.key, run, attempts=1)
        except FailedElsewhere:
            self.supplied["sharing"] = None
        else:
            self.supplied["sharing"] = {"archive": self.line.upload(str(parcel), "results")}

    def _share_hashes(self, needs: Needs) -> None:
        def read() -> Any:
            self.line.say(f"reading {amount(needs.size)} of the model, to know it by its content")
            order = codec.encode(Order(Verb.HASH, paths=needs.names))
            return self.line.call({"state_dir": self.state_dir, "order": order}, "model")

        self.supplied["model_hashes"] = Board("hashes").once(needs.key, read)["answer"]
