"""The list of servers for Prometheus's file discovery. Each host keeps its own entry in it."""

from __future__ import annotations

import ipaddress
import json
import os
import re
from pathlib import Path
from typing import Any, Mapping, Protocol

from ansible.utils.display import Display

from ...module_utils._base import durable, locks
from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._operations.target import Target
from ...module_utils._store import codec
from .._inputs import limits, text
from .._rollout.link import Action

LOCK_TIMEOUT = 60
NODE = "vllm_node"

Entry = dict[str, Any]


class Host(Action, Protocol):
    @property
    def address(self) -> str | None: ...


def keep_up(host: Host, state_dir: str) -> None:
    """At the end of a playbook."""
    if path := host.variables["vllm_prometheus_file"]:
        options = {name: host.variables[f"vllm_prometheus_{name}"] for name in ("address", "labels")}
        list_server(host, {**options, "path": path, "state_dir": state_dir})


def list_server(host: Host, options: dict[str, Any]) -> dict[str, Any]:
    """`options` are those of the scrape_target module."""
    found, wanted = host.call(options, "scrape_target")["target"], None
    if found:
        target = codec.decode(Target, found)
        if address := options.get("address") or address_of(target, host.address or "127.0.0.1", not host.address):
            wanted = entry(host.host, target, str(address), options.get("labels") or {})
        else:
            Display().warning(
                f"[{host.host}] Prometheus cannot reach a server on {target.address}, so it is not listed. "
                "Set vllm_host, or vllm_prometheus_address."
            )
    file = Path(os.path.realpath(os.path.expanduser(options["path"])))
    return {"changed": update(file, host.host, wanted, host.check_mode), "entry": wanted}


def address_of(target: Target, of_host: str, is_local: bool) -> str | None:
    """None for another machine's loopback, at which Prometheus would find its own."""
    listening = ipaddress.ip_address(target.address)
    if listening.is_unspecified:
        return of_host
    return None if listening.is_loopback and not is_local else target.address


def entry(host: str, target: Target, address: str, labels: object) -> Entry:
    if not isinstance(labels, Mapping):
        raise FleetError("vllm_prometheus_labels must be a mapping of names to values.")
    refuse(
        "vllm_prometheus_labels cannot be used:",
        (
            f"{name!r} is not a label that you can set. Use letters, digits and underscores, and not {NODE}."
            for name in labels
            if name == NODE or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name))
        ),
    )
    own = {
        NODE: host,
        "vllm_pool": target.model,
        "vllm_release": target.release,
        "vllm_deploy": target.deploy,
        "vllm_configuration": target.configuration,
    }
    given = {name: str(value) for name, value in labels.items()}
    return {"targets": [_with_port(address, target.port)], "labels": {**own, **given}}


def _with_port(address: str, port: int) -> str:
    if re.fullmatch(r"[0-9A-Fa-f.]*(?::[0-9A-Fa-f.]*){2,}", address):
        return f"[{address}]:{port}"
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?", address)
    if not match:
        raise FleetError(f"{address!r} is no address. Set vllm_prometheus_address to HOST or HOST:PORT.")
    return address if match[1] else f"{address}:{port}"


def update(file: Path, host: str, wanted: Entry | None, check_mode: bool) -> bool:
    """Returns whether the file differed. Prometheus never sees half of one."""
    if file.suffix != ".json":
        raise FleetError(f"vllm_prometheus_file is {file}. Prometheus reads JSON only from a name that ends in .json.")
    if not file.parent.is_dir():
        raise FleetError(f"vllm_prometheus_file is {file}, and the controller has no such folder. Make it.")
    try:
        with locks.locked(str(file.parent), LOCK_TIMEOUT):
            before = _read(file)
            after = [each for each in before if _node(each) != host] + ([wanted] if wanted else [])
            after.sort(key=_node)
            differs = after != sorted(before, key=_node)
            if differs and not check_mode:
                durable.write(str(file), (json.dumps(after, indent=2) + "\n").encode())
    except OSError as error:
        raise FleetError(f"Cannot write {file}: {error.strerror}. Name another vllm_prometheus_file.") from error
    return differs


def _node(entry: Entry) -> str:
    return str((entry.get("labels") or {}).get(NODE, ""))


def _read(file: Path) -> list[Entry]:
    content = text.read(file, limits.CHECKSUMS_BYTES).strip() if file.exists() else ""
    advice = "It was left as it is. Correct it, or delete it and run the status playbook."
    try:
        entries = json.loads(content or "[]")
    except ValueError as error:
        raise FleetError(f"{file} is no JSON: {error}. {advice}") from error
    if not (isinstance(entries, list) and all(map(_is_entry, entries))):
        raise FleetError(f"{file} is no list of Prometheus targets. {advice}")
    return entries


def _is_entry(value: object) -> bool:
    return isinstance(value, dict) and "targets" in value and isinstance(value.get("labels") or {}, dict)
