"""From a deploy's inputs to the server that they describe."""

from __future__ import annotations

import os
import re
from typing import Any, Mapping

from .._base import digests
from .._base.errors import FleetError, refuse
from .._patch.tree import Tree
from .._probe.environment import service_environment
from .._service import argv, secrets, unit
from .._service.legacy import KEY as LEGACY_KEY
from .._service.records import Server

# Without the first three, vLLM contacts outside hosts while it starts.
DEFAULT_ENV = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")


def environment(request: Mapping[str, Any]) -> dict[str, str]:
    layers = (DEFAULT_ENV, request["node"]["env"], *(pack["env"] for pack in request["packs"]), request["env"])
    env = service_environment(*layers)
    problems = [f"{name!r} is no variable." for name, value in env.items() if "=" in name or "\0" in name + value]
    if secrets.API_KEY in env:
        problems.append(f"{secrets.API_KEY} would be stored in the release. Set vllm_api_key instead.")
    refuse("vllm_env cannot be used:", problems)
    return env


def model_id(model: str | None) -> str | None:
    """Changes when a local model's configuration, or the name or size of a weight file, does."""
    if not (model and os.path.isabs(model) and os.path.exists(model)):
        return None
    if not os.path.isdir(model):
        return digests.of_value(os.path.getsize(model))
    files = {name: os.path.join(model, name) for name in os.listdir(model)}
    sizes = {name: os.path.getsize(path) for name, path in files.items() if name.endswith(WEIGHTS)}
    return digests.of_value([sizes, digests.of_file(files["config.json"]) if "config.json" in files else None])


def _binds_everywhere(tree: Tree) -> bool:
    """vLLM 0.6.3's habit. Verify would find it too, but only after the server had been open to all."""
    return b'sock.bind(("", args.port))' in (tree.read("vllm/entrypoints/openai/api_server.py") or b"")


def server(request: Mapping[str, Any], tree: Tree, used_paths: list[str]) -> Server:
    given, facts = request["server"], request["node"]
    manager = facts["service_manager"] if given["manager"] == "auto" else given["manager"]
    model = given["model"] or None
    if model is None and manager != "baked":
        raise FleetError("vllm_model is not set. Set it to the model's folder on the node, or to its name on a hub.")
    if not 0 < given["port"] < 65536:
        raise FleetError(f"vllm_port is {given['port']}. Give a number from 1 to 65535.")
    for variable, value in (("vllm_service_name", given["name"]), ("vllm_user", given["user"] or "unset")):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", value):
            raise FleetError(f"{variable} is {value!r}. Use letters, digits, dots, dashes and underscores.")
    binds_everywhere = _binds_everywhere(tree)
    if binds_everywhere and given["host"] != "0.0.0.0":
        raise FleetError(
            f"This vLLM ignores --host, and would listen on every interface instead of {given['host']}. "
            "Add honor_host to vllm_packs."
        )
    flags = argv.normalise(given["args"])
    described = Server(
        manager=manager,
        name=given["name"],
        user=given["user"] or ("vllm" if manager == "systemd" else None),
        groups=sorted(facts["gpu_groups"]),
        argv=argv.build(
            facts["python"]["executable"], tree.exists(argv.SERVE_COMMAND), model, given["host"], given["port"], flags
        ),
        args=flags,
        host=given["host"],
        port=given["port"],
        reuses_address=not binds_everywhere,
        allow_unauthenticated=given["allow_unauthenticated"],
        model=model,
        model_id=None if manager == "baked" else model_id(model),
        stop_timeout=given["stop_timeout"],
        unit=None,
        commands={},
    )
    if manager == "systemd":
        words = (part for word in [*described["argv"], *used_paths] for part in word.split(os.pathsep))
        described["unit"] = unit.render(described, tree.survey.store, words)
    return described


def legacy_server(request: Mapping[str, Any], successor: Server | None) -> Server | None:
    """The server that the user started by hand, if they have said how."""
    given = request["legacy"] or {}
    if successor is None or not (given.get("stop") or given.get("start")):
        return None
    if not (given["stop"] and given["start"]):
        raise FleetError("Set both vllm_legacy_stop and vllm_legacy_start, so that a failed deploy can be undone.")
    return {
        **successor,
        "manager": "legacy",
        "user": None,
        "argv": [],
        "args": {},
        "port": given["port"] or successor["port"],
        "reuses_address": False,
        "model": None,
        "model_id": None,
        "unit": None,
        "commands": {"stop": given["stop"], "start": given["start"]},
    }


def refuse_secrets_in(legacy: Server | None, secret_env: Mapping[str, str]) -> None:
    if legacy and secrets.redact(legacy["commands"], secret_env) != legacy["commands"]:
        raise FleetError(
            "vllm_legacy_start or vllm_legacy_stop holds a secret, and they are stored where the node's users can "
            f'read them. Write "${LEGACY_KEY}" for the key in the start command.'
        )
