"""Stages a release on a node: for the stage module, and for a rollout."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

from ansible.module_utils.common.validation import check_type_dict
from ansible.utils.display import Display

from ...module_utils._base.errors import FleetError, given
from ...module_utils._engine import argv, parallelism
from ...module_utils._model.patched import SERVED_NAME
from .._inputs import command as command_options
from .._inputs import libraries
from .._inputs.inventory import Inventory
from .._packs import checks, refs, templates
from . import needs, runtimes
from .transfer import Line


def _serving(server: dict[str, Any], copy: dict[str, Any]) -> dict[str, Any]:
    """The copy's folder differs for each revision, so clients call the model by its source."""
    flags = argv.normalise(check_type_dict(server["args"]))
    named = flags if argv.value_of(flags, SERVED_NAME) else {**flags, SERVED_NAME: copy["name"]}
    return {**server, "model": copy["path"], "args": named}


def spelled_out(line: Line, args: dict[str, Any]) -> dict[str, Any]:
    """With the command, the model's copy and the replica as the plain options that they stand for."""
    own = line.task_vars["hostvars"][line.host] if args.get("command") else ()  # it has no role's defaults
    args = command_options.for_stage(args, own)
    if args.get("server"):  # Ansible logs a module's options on the node, so a key among them must not get there
        argv.normalise(command_options.flags_of(args["server"]))
    if copy := args.pop("model_copy", None):
        args["server"] = _serving(args["server"], copy)
    replica = args.pop("replica", None)
    if rank := replica and Inventory(line.task_vars).rank(line.host, replica):
        flags = parallelism.over_nodes(argv.normalise(check_type_dict(args["server"]["args"])), len(rank["hosts"]))
        args["server"] = {**args["server"], "args": flags, "rank": rank}
    return args


def stage(line: Line, args: dict[str, Any], check_mode: bool) -> dict[str, Any]:
    if args.get("server"):  # verify needs it, and by then the old server has stopped
        libraries.require("jmespath")
    args = spelled_out(line, args)
    for name in ("forbid_log", "require_log", "allow_log"):
        texts = args[name] = args.get(name) or []
        if not isinstance(texts, list) or not all(str(text).strip() and "\n" not in str(text) for text in texts):
            raise FleetError(f"vllm_{name} must be a list of texts, each of one line and none of them empty.")
    forbidden = [*checks.catalogue()["forbid_log"], *args["forbid_log"]]
    ref, commits = args.pop("payload_ref", None), args.pop("payload_commits", None)
    if "packs" not in args:
        raise FleetError("`packs` is missing. List the packs to apply, or [] to restore the originals.")
    packs, payloads = refs.choose(args["packs"], ref, commits)
    args = {**args, "checks": checks.resolve(args.get("checks") or []), "forbid_log": forbidden}
    runtime = runtimes.read(line, args["runtime"]) if args.get("runtime") else None
    args["runtime"] = runtime and {"digest": runtime.lock.digest}

    def render(path: str) -> str:
        """Staging probes the node itself. A template that reads the facts needs them one call earlier."""
        if "vllm_probe" not in line.task_vars and b"vllm_probe" in Path(path).read_bytes():
            probe: dict[str, Any] = {name: args[name] for name in ("python", "env") if name in args}
            if runtime:
                made = runtimes.provide(line, runtime, args, check_mode)
                probe.update({} if check_mode and made["changed"] else {"python": made["python"]})
            line.task_vars["vllm_probe"] = line.call(probe, "node_info")
            cast(Any, line)._templar.available_variables = line.task_vars
        return templates.render(line, path)

    bundle = needs.read_packs(line, packs, render)
    result = needs.Supplier(line, "stage", args, bundle, lambda: runtimes.provide(line, given(runtime), args)).answer()
    for warning in result["not_taken"]:
        Display().warning(f"[{line.host}] {warning}")
    return {**result, "payloads": refs.seen(payloads, bundle.listed)}
