"""How many GPUs a server takes on this node, and whether it reaches beyond the node."""

from __future__ import annotations

from typing import Any, Mapping

from .._base.errors import FleetError
from .._records.release import Rank
from .dialect import Dialect

NODES = "nnodes"
_OF_A_RANK = ("node-rank", "master-addr", "master-port", "headless")
# With these, vLLM listens for other machines, or tells them its address.
_REACH_OTHERS = (
    "data-parallel-address",
    "kv-transfer-config",
    "kv-events-config",
    "ec-transfer-config",
    "ec-events-config",
    "weight-transfer-config",
)
_PER_REPLICA = ("tensor-parallel-size", "pipeline-parallel-size", "prefill-context-parallel-size")


def _size(flags: Mapping[str, Any], name: str, least: int = 1) -> int:
    size = "1" if flags.get(name) is None else str(flags[name])
    if not size.isdecimal() or int(size) < least:
        raise FleetError(f"{name} in vllm_args is {size!r}. Give a whole number of {least} or more.")
    return int(size)


def uses_ray(flags: Mapping[str, Any]) -> bool:
    return "ray" in (flags.get("distributed-executor-backend"), flags.get("data-parallel-backend"))


def may_span_nodes(flags: Mapping[str, Any]) -> bool:
    has_peers = any(value and name.partition(".")[0] in _REACH_OTHERS for name, value in flags.items())
    return uses_ray(flags) or _size(flags, "nnodes") > 1 or has_peers


def over_nodes(flags: Mapping[str, Any], count: int) -> dict[str, Any]:
    """The flags that all ranks of a replica share."""
    if own := [name for name in (NODES, *_OF_A_RANK) if name in flags]:
        raise FleetError(f"vllm_replica sets {', '.join(own)} from the inventory. Take that out of the server's flags.")
    if uses_ray(flags):
        raise FleetError("vllm_replica is for vLLM's own multi-node mode. Unset it, or take Ray out of the flags.")
    return {**flags, NODES: count}


def of_rank(flags: Mapping[str, Any], rank: Rank, dialect: Dialect) -> dict[str, Any]:
    """The flags that one rank adds to those that all share."""
    over_nodes({name: value for name, value in flags.items() if name != NODES}, len(rank.hosts))  # abbreviated ones
    if not dialect.has_nodes:
        raise FleetError(
            "This vLLM spans nodes only through Ray. Upgrade it, or unset vllm_replica and follow docs/topologies.md."
        )
    local_gpus(flags)  # refuses sizes that do not fit the nodes
    return dict(zip(_OF_A_RANK, (rank.number, rank.head, rank.port, bool(rank.number) or None)))


def local_gpus(flags: Mapping[str, Any]) -> int:
    """Each worker takes one. Ray places the workers itself, and may put all but the first on other nodes."""
    workers, replicas, nodes = 1, _size(flags, "data-parallel-size"), _size(flags, "nnodes")
    for name in _PER_REPLICA:
        workers *= _size(flags, name)
    if uses_ray(flags):
        return 1
    if nodes > 1:
        if workers * replicas % nodes:
            raise FleetError(
                f"The server's {workers * replicas} workers cannot be shared evenly among {nodes} nodes. "
                "Correct the number of nodes, or the parallel sizes in vllm_args."
            )
        return workers * replicas // nodes
    if flags.get("data-parallel-size-local") is not None:
        return workers * _size(flags, "data-parallel-size-local", least=0)
    is_one_of_several = flags.get("data-parallel-rank") is not None or flags.get("data-parallel-external-lb")
    return workers if is_one_of_several else workers * replicas
