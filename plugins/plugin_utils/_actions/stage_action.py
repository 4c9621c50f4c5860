"""Stages a release on a node: for the stage module, and for a rollout."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ansible.module_utils.common.validation import check_type_dict
from ansible.utils.display import Display

from ...module_utils._base import digests, locks
from ...module_utils._base.errors import FleetError
from ...module_utils._engine import argv, parallelism
from ...module_utils._model.view import SERVED_NAME
from .._inputs import command as command_options
from .._inputs import libraries
from .._inputs.inventory import Inventory
from .._packs import checks, refs
from .._packs.loader import run_folder
from .._supply.arrival import amount
from .action import ModuleFailed
from .runtime_action import RuntimeAction

HASHING_SECONDS = 24 * 3600


def _serving(server: dict[str, Any], copy: dict[str, Any]) -> dict[str, Any]:
    """The copy's folder differs for each revision, so clients call the model by its source."""
    flags = argv.normalise(check_type_dict(server["args"]))
    named = flags if argv.value_of(flags, SERVED_NAME) else {**flags, SERVED_NAME: copy["name"]}
    return {**server, "model": copy["path"], "args": named}


class StageAction(RuntimeAction):
    def spelled_out(self, args: dict[str, Any]) -> dict[str, Any]:
        """With the command, the model's copy and the replica as the plain options that they stand for."""
        own = self.task_vars["hostvars"][self.host] if args.get("command") else ()  # it has no role's defaults
        args = command_options.for_stage(args, own)
        if args.get("server"):  # Ansible logs a module's options on the node, so a key among them must not get there
            argv.normalise(command_options.flags_of(args["server"]))
        if copy := args.pop("model_copy", None):
            args["server"] = _serving(args["server"], copy)
        replica = args.pop("replica", None)
        if rank := replica and Inventory(self.task_vars).rank(self.host, replica):
            flags = parallelism.over_nodes(argv.normalise(check_type_dict(args["server"]["args"])), len(rank["hosts"]))
            args["server"] = {**args["server"], "args": flags, "rank": rank}
        return args

    def stage(self, args: dict[str, Any]) -> dict[str, Any]:
        if args.get("server"):  # verify needs it, and by then the old server has stopped
            libraries.require("jmespath")
        args = self.spelled_out(args)
        for name in ("forbid_log", "require_log", "allow_log"):
            texts = args[name] = args.get(name) or []
            if not isinstance(texts, list) or not all(str(text).strip() and "\n" not in str(text) for text in texts):
                raise FleetError(f"vllm_{name} must be a list of texts, each of one line and none of them empty.")
        forbidden = [*checks.catalogue()["forbid_log"], *args["forbid_log"]]
        ref, commits = args.pop("payload_ref", None), args.pop("payload_commits", None)
        payloads: dict[int, refs.Payload] = {}
        if "packs" in args:
            args["packs"], payloads = refs.choose(args["packs"], ref, commits)
        args = {**args, "checks": checks.resolve(args.get("checks") or []), "forbid_log": forbidden}
        runtime = self.read_runtime(args["runtime"]) if args.get("runtime") else None
        args["runtime"] = runtime and {"digest": runtime.lock.digest}
        self._args, self._runtime = args, runtime
        try:
            result = self._stage_with_hashes(args)
        except ModuleFailed as error:
            if not (runtime and error.details.get("lacks_environment")):
                raise
            self.provide(runtime, args)
            result = self._stage_with_hashes(args)
        for line in result["not_taken"]:
            Display().warning(f"[{self.host}] {line}")
        return {**result, "payloads": refs.seen(payloads, self.bundle.listed)}

    def _stage_with_hashes(self, args: dict[str, Any]) -> dict[str, Any]:
        try:
            return self.send_packs(args, "stage")
        except ModuleFailed as error:
            if "unhashed" not in error.details:
                raise
            hashes = self._hash_once(args, error.details["unhashed"], error.details["unhashed_bytes"])
        return self.send_packs({**args, "model_hashes": hashes}, "stage")

    def _hash_once(self, args: dict[str, Any], files: dict[str, str], size: int) -> Any:
        """Nodes that share their storage find the same stamps. The first reads the files, and the others wait."""
        shared = run_folder() / f"model-{digests.of_value(sorted(files))}"
        with locks.locked(f"{shared}.lock", HASHING_SECONDS):
            if not shared.exists():
                self.say(f"reading {amount(size)} of the model, to know it by its content")
                place = {name: args[name] for name in ("state_dir",) if name in args}
                answer = self.call({**place, "packs": [], "hash_files": list(files.values())}, "stage")
                shared.write_text(json.dumps(answer["model_hashes"]))
            return json.loads(shared.read_text())

    def render(self, path: str) -> str:
        """Staging probes the node itself. A template that reads the facts needs them one call earlier."""
        if "vllm_probe" not in self.task_vars and b"vllm_probe" in Path(path).read_bytes():
            probe: dict[str, Any] = {name: self._args[name] for name in ("python", "env") if name in self._args}
            if self._runtime:
                check_mode = bool(self._task.check_mode)
                made = self.provide(self._runtime, self._args, check_mode)
                probe.update({} if check_mode and made["changed"] else {"python": made["python"]})
            self.task_vars["vllm_probe"] = self.call(probe, "node_info")
            self._templar.available_variables = self.task_vars
        return super().render(path)

    def packs(self) -> list[Any]:
        return [{**pack, "checks": list(map(checks.ordered, pack["checks"]))} for pack in self.bundle.packs]
