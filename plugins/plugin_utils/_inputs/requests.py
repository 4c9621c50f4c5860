"""A host's variables, as what a deploy asks of its node."""

from __future__ import annotations

from dataclasses import replace

from ...module_utils._base.blanking import Blanker
from ...module_utils._base.errors import FleetError, given
from ...module_utils._engine import argv, parallelism
from ...module_utils._model.patched import SERVED_NAME
from ...module_utils._records.request import HandStartedRequest, RankRequest, Request, ServerRequest
from ...module_utils._slot import secrets
from ...module_utils._supervisor.hand_started import KEY
from .inventory import Inventory
from .variables import Variables


def read(variables: Variables) -> Request:
    return replace(
        of_files(variables),
        model=None,
        server=_server(variables),
        legacy=_hand_started(variables),
        checks=variables["vllm_checks"],
        forbid_log=variables["vllm_forbid_log"],
        require_log=variables["vllm_require_log"],
        allow_log=variables["vllm_allow_log"],
        preflight=variables["vllm_preflight"],
        force=variables["vllm_force_restart"],
        packs_are_unset=variables["vllm_packs"] is None,
    )


def of_files(variables: Variables) -> Request:
    """For a release of files and kernels, without a server."""
    return variables.record(
        Request,
        packs=variables["vllm_packs"] or [],
        interpreter=variables["vllm_python"],
        kernels={
            "toolchain": variables["vllm_toolchain"],
            "arch": variables["vllm_kernel_arch"],
            "jobs": variables["vllm_build_jobs"],
        },
        preflight=False,
        checks=[],
        forbid_log=[],
        require_log=[],
        allow_log=[],
    )


def serving_copy(request: Request, path: str, name: str) -> Request:
    """With a model that was brought. Its folder differs for each revision, so clients call it by its source's name."""
    server = given(request.server)
    flags = argv.normalise(server.args)
    named = flags if argv.value_of(flags, SERVED_NAME) else {**flags, SERVED_NAME: name}
    return replace(request, server=replace(server, model=path, args=named))


def with_parts(request: Request, parts: list[str]) -> Request:
    server = given(request.server)
    return replace(request, server=replace(server, rank=replace(given(server.rank), parts=parts)))


def _hand_started(variables: Variables) -> HandStartedRequest:
    request = variables.record(
        HandStartedRequest, "legacy_", may_close="vllm_host" in variables.of(variables.host).task_vars
    )
    commands = [request.stop, request.start]
    if any(commands) and Blanker(secrets.unseal(variables.sealed()))(commands) != commands:
        raise FleetError(
            "vllm_legacy_start or vllm_legacy_stop holds a secret, and the node logs and stores them where its users "
            f'can read them. Write "${KEY}" for the key in the start command.'
        )
    return request


def _server(variables: Variables) -> ServerRequest:
    manager, name, rank = variables["vllm_service_manager"], variables["vllm_service_name"], _rank(variables)
    server = variables.record(ServerRequest, manager=manager, name=name, rank=rank)
    flags = argv.normalise(server.args)  # refuses a key, which the node would log with the module's options
    return replace(server, args=parallelism.over_nodes(flags, len(rank.hosts))) if rank else server


def _rank(variables: Variables) -> RankRequest | None:
    name, host = variables["vllm_replica"], variables.host
    if name is None:
        return None
    inventory = Inventory(variables.task_vars)
    hosts = inventory.replica(name)
    if host not in hosts:
        raise FleetError(
            "vllm_replica is set in a play or a role, where other hosts cannot see it. Set it in the inventory."
        )
    if len(hosts) == 1:
        return None
    head = variables.of(hosts[0])
    port = (head if "vllm_replica_port" in head.task_vars else variables)["vllm_replica_port"]
    return RankRequest(name, hosts, hosts.index(host), inventory.address(host), inventory.address(hosts[0]), port)
