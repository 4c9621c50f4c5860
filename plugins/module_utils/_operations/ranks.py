"""What being one rank of a server over several nodes adds to a release."""

from __future__ import annotations

from dataclasses import replace

from .._base import digests, interfaces
from .._base.errors import FleetError, given
from .._records.release import Rank, Release
from .._records.request import RankRequest
from .._store.releases import ID_LENGTH


def describe(asked: RankRequest) -> Rank:
    if not 0 < asked.port < 65535:
        raise FleetError(f"vllm_replica_port is {asked.port}. Give a number from 1 to 65534.")
    return Rank(asked.replica, asked.hosts, asked.number, asked.head, asked.port)


def environment(asked: RankRequest) -> dict[str, str]:
    """Left to themselves, vLLM, Gloo and NCCL each guess an interface, and often not the same one."""
    address, interface = interfaces.find(asked.address)
    return {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def joined(release: Release, parts: list[str] | None, committed: Release | None) -> Release:
    """`release`, under an id that hashes every rank's part. Until `parts` are known, the others count as unchanged."""
    server = given(release.server)
    rank, before = given(server.rank), committed.server.rank if committed and committed.server else None
    known = list(parts or (before.parts if before and before.hosts == rank.hosts else [""] * len(rank.hosts)))
    known[rank.number] = release.id
    whole = digests.of_value([rank.number, known])[:ID_LENGTH]
    return replace(release, id=whole, server=replace(server, rank=replace(rank, parts=known)))
