"""The variables that say where a model comes from, and how it travels."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Mapping, Optional

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError
from ...module_utils._engine import argv
from ...module_utils._model.choosing import Wish
from ...module_utils._model.peers import Peer
from .._inputs.variables import Variables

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
    bytes_a_second: float  # 0 for no limit
    peer: Optional[Peer]  # where this node serves the others, if they may pass files on
    token: Optional[str] = field(repr=False)

    @property
    def key(self) -> str:
        """Equal for hosts that need the same files."""
        return digests.of_value([vars(self.source), vars(self.wish)])


def read(variables: Variables) -> Settings:
    if variables["vllm_model"]:
        variable = "vllm_model" if variables.task_vars.get("vllm_model") else "vllm_command"
        raise FleetError(f"vllm_model_source names the model, and so does {variable}. Keep one.")
    flags = argv.normalise(variables["vllm_args"])
    loading = {name: value for name in _LOADING if (value := argv.value_of(flags, name)) is not None}
    source = dict(variables["vllm_model_source"])
    include, exclude = (_patterns(name, source.pop(name, None)) for name in ("include", "exclude"))
    bandwidth = variables["vllm_model_bandwidth"]
    if not (bandwidth == 0 or 0.001 <= bandwidth < 1e9):
        raise FleetError(f"vllm_model_bandwidth is {bandwidth:g}. Give MiB a second, or 0 for no limit.")
    return Settings(
        _source(source),
        Wish(loading, include, exclude),
        bandwidth * 2**20,
        _peer(variables) if variables["vllm_model_peers"] else None,
        str(variables["vllm_secret_env"].get("HF_TOKEN") or "").strip() or None,
    )


def _peer(variables: Variables) -> Peer:
    address = variables["vllm_model_peer_address"] or variables["vllm_address"]
    return Peer(
        address or str(variables.of(variables.host).task_vars.get("ansible_host", variables.host)),
        variables["vllm_model_peer_port"],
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
