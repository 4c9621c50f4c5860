"""The variables that say where a model comes from, and how it travels."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Dict, Mapping, Optional

from ansible.module_utils.common import validation

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError
from ...module_utils._engine import argv
from ...module_utils._model.choosing import Wish
from ...module_utils._model.peers import Peer
from ...module_utils._slot import secrets
from .._inputs import command as options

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
