"""From a deploy's request to the server and the environment that it describes."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any, Mapping

from .._base import interfaces, paths, ports
from .._base.errors import FleetError, refuse
from .._engine import argv, parallelism, reading, traits
from .._engine.dialect import Dialect
from .._files.tree import Tree
from .._model import named
from .._probe.node import vllm_folder
from .._probe.platforms import service_environment
from .._records.release import Rank, Release, Server
from .._records.request import RankRequest, Request, ServerRequest
from .._supervisor import registry
from .._supervisor.container_init import CACHES
from .._supervisor.containers import ENGINE_SECONDS, Engine, mounted_by
from .._supervisor.hand_started import container_commands


def environment(request: Request) -> dict[str, str]:
    dialect = Dialect.installed(vllm_folder(request.node))
    defaults = traits.default_env(reading.read(request.server.args, dialect).read if request.server else {})
    as_rank = _rank_environment(request.server.rank) if request.server and request.server.rank else {}
    layers = (defaults, request.node["env"], *(pack["env"] for pack in request.packs), as_rank, request.env)
    env = service_environment(*layers)
    problems = [f"{name!r} is no variable." for name, value in env.items() if "=" in name or "\0" in name + value]
    if traits.API_KEY in env:
        problems.append(f"{traits.API_KEY} would be stored in the release. Set vllm_api_key instead.")
    refuse("vllm_env cannot be used:", problems)
    return env


def describe(given: ServerRequest, request: Request, tree: Tree, used_paths: list[str]) -> Server:
    manager = request.node["service_manager"] if given.manager == "auto" else given.manager
    supervisor, model = registry.BY_NAME[manager], given.model or None
    if model is None and supervisor.serves_here:
        raise FleetError(
            "vllm_model is not set. Set it to the model's folder on the node, or to its name on a hub. "
            "In vllm_command, put the model right after `serve`."
        )
    dialect = Dialect(tree.read)
    # Verify would find it too, but only after the server had been open to all.
    binds_everywhere = dialect.binds_everywhere
    if binds_everywhere and given.host != "0.0.0.0":
        raise FleetError(
            f"This vLLM ignores --host, and would listen on every interface instead of {given.host}. "
            "Add honor_host to vllm_packs."
        )
    flags, passed = reading.read(given.args, dialect)
    unreachable = reading.unreachable(flags) if supervisor.serves_here else ()
    refuse("The server's flags cannot be used:", [*unreachable, *reading.relative_paths(model, flags)])
    if given.hang_timeout and flags.get("disable-log-stats"):
        raise FleetError("vllm_hang_timeout reads the server's metrics. Take disable_log_stats out of vllm_args.")
    if request.node["platform"] != "cpu" and flags.get("device") != "cpu":
        _refuse_gpu_names(dialect, environment(request).get("CUDA_VISIBLE_DEVICES", ""))
    if request.image and parallelism.uses_ray(flags):
        raise FleetError("A container cannot join this node's Ray cluster. Use vllm_replica, or mp as the backend.")
    rank = _rank(given.rank) if given.rank else None
    if rank and not supervisor.serves_here:
        raise FleetError("A baked server cannot be a rank of a replica. Unset vllm_replica.")
    all_flags = {**passed, **parallelism.of_rank(flags, rank, dialect)} if rank else passed
    server = Server(
        manager=manager,
        name=given.name,
        user=given.user or supervisor.default_user,
        groups=sorted(request.node["gpu_groups"]),
        argv=argv.build(request.python, dialect.has_serve, model, given.host, given.port, all_flags, dialect.off),
        args=flags,
        host=given.host,
        port=given.port,
        reuses_address=not binds_everywhere,
        allow_unauthenticated=given.allow_unauthenticated,
        model=model,
        stop_timeout=given.stop_timeout,
        commands={},
        hang_timeout=given.hang_timeout,
        rank=rank,
        image=request.image,
    )
    words = [part for word in [*server.argv, *used_paths] for part in word.split(os.pathsep)]
    return replace(server, needs_tmp=not request.image and needs_tmp(flags, [tree.survey.store.folder, *words]))


def needed_paths(release: Release) -> list[str]:
    """Where the things lie whose file systems a start must wait for."""
    server = release.server
    if server is None:
        return []
    found = [server.model or "", str(server.args.get("download-dir"))]
    found += named.read_by(server.args)
    found += [folder for name, folder in release.env.items() if CACHES.fullmatch(name)]
    if server.image:
        found += mounted_by(server.image.options).values()
    else:
        found += [*server.argv[:1], *release.roots, *release.env.get("PYTHONPATH", "").split(os.pathsep)]
    return list(filter(os.path.isabs, found))


def needs_tmp(flags: Mapping[str, Any], used_paths: list[str]) -> bool:
    """Ray's cluster has its sockets in /tmp/ray."""
    is_in_tmp = any(paths.is_within(path, tmp) for path in used_paths for tmp in ("/tmp", "/var/tmp"))
    return is_in_tmp or parallelism.uses_ray(flags)


def _rank(asked: RankRequest) -> Rank:
    return Rank(asked.replica, asked.hosts, asked.number, asked.head, asked.port)


def _rank_environment(asked: RankRequest) -> dict[str, str]:
    """Left to themselves, vLLM, Gloo and NCCL each guess an interface, and often not the same one."""
    address, interface = interfaces.find(asked.address)
    return {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def _refuse_gpu_names(dialect: Dialect, visible: str) -> None:
    name = re.search(r"(?:GPU|MIG)-[^,]*", visible)
    if name and dialect.needs_gpu_numbers:
        raise FleetError(
            f"CUDA_VISIBLE_DEVICES names {name[0]}, and this vLLM reads only numbers there: it would crash as it "
            "starts. Give the GPUs' numbers in vllm_env, with CUDA_DEVICE_ORDER: PCI_BUS_ID."
        )


def _refuse_closing(host: str, port: int) -> None:
    is_open = not all(ports.is_loopback(each.address) for each in ports.listeners(host, port))
    if is_open and ports.is_loopback(ports.resolve(host)):
        raise FleetError(
            f"Other machines reach the container on port {port}, and its successor would listen only on {host}. "
            f"Nothing was stopped. In the inventory, set vllm_host to 0.0.0.0, or to {host} to shut them out."
        )


def hand_started(request: Request, successor: Server | None) -> Server | None:
    """The server that the user started by hand: if they have said how, or if it is a container, like its successor."""
    given = request.legacy
    if successor is None or given is None:
        return None
    if bool(given.stop) != bool(given.start):
        raise FleetError("Set both vllm_legacy_stop and vllm_legacy_start, so that a failed deploy can be undone.")
    port, stop_timeout = given.port or successor.port, successor.stop_timeout
    commands = {"stop": given.stop, "start": given.start} if given.stop and given.start else None
    if commands is None and request.image:
        commands = container_commands(Engine.running(request.image), successor.host, port, stop_timeout)
        stop_timeout += ENGINE_SECONDS
        if commands and not given.may_close:
            _refuse_closing(successor.host, port)
    if commands is None:
        return None
    return replace(
        successor,
        manager=registry.HAND_STARTED,
        user=None,
        argv=[],
        args={},
        port=port,
        stop_timeout=stop_timeout,
        reuses_address=False,
        model=None,
        hang_timeout=0,
        rank=None,
        needs_tmp=False,
        image=None,
        commands=commands,
    )
