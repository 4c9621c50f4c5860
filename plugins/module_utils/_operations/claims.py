"""What a server needs for itself on its machine, and where two servers would be in each other's way."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Iterator, List, Mapping, Optional

from .._base import ports, processes
from .._base.errors import FleetError, given, refuse
from .._engine import parallelism
from .._engine.dialect import Dialect
from .._probe.selection import offered_gpus
from .._records.release import Release
from .._slot import holder
from .._slot.slot import Slot
from .._supervisor import accounts, neighbours
from .._supervisor.registry import supervisor_of

HEADLINE = "Two servers would be in each other's way on this machine, so nothing was stopped:"


@dataclass(frozen=True)
class Claim:
    machine: str
    state_dir: str
    host: str
    port: int
    unit: Optional[str]
    patches: Optional[str]  # the install, unless it is only read
    gpus: List[int]
    share: float  # of each one's memory
    taken_from: Optional[str] = None  # the inventory name that put another server into this state folder
    ranks_ports: List[int] = field(default_factory=list)  # of a replica's head


def of(slot: Slot, release: Release, facts: Mapping[str, Any]) -> Claim:
    server, last, installed = given(release.server), holder.read(slot.store), slot.service.installed
    is_other = installed and (installed.port, installed.name) != (server.port, server.name)
    uses_gpus = release.platform != "cpu" and server.args.get("device") != "cpu"
    cards = offered_gpus(facts, server.args, release.env)[: parallelism.local_gpus(server.args)] if uses_gpus else []
    return Claim(
        f"{processes.boot_id()} {os.readlink('/proc/self/ns/mnt')} {os.readlink('/proc/self/ns/net')}",
        os.path.realpath(slot.store.folder),
        str(ports.resolve(server.host)),  # the controller compares it
        server.port,
        server.name if supervisor_of(slot.store, server).has_unit else None,
        release.root if release.imported == release.root else None,
        [card["index"] for card in cards],
        _share(server.args, release.root),
        last.run.host if last and is_other else None,
        [server.rank.port, server.rank.tether_port] if server.rank and not server.is_headless else [],
    )


def _share(flags: Mapping[str, Any], vllm: str | None) -> float:
    try:
        return float(flags["gpu-memory-utilization"])
    except (KeyError, TypeError, ValueError):  # the rehearsal refuses what is no number
        return Dialect.installed(vllm).memory_share(flags)


def clashes(own: Claim, others: Mapping[str, Claim]) -> Iterator[str]:
    """`others` are on the same machine, under what the operator calls them."""
    for name, other in others.items():
        if own.state_dir == other.state_dir:
            yield f"{name} has the state folder {own.state_dir} too. Give each its own vllm_state_dir."
        if own.port == other.port and ports.overlap(own.host, other.host):
            yield f"{name} has the port {own.port} too. Give each its own vllm_port."
        for port in sorted({own.port, *own.ranks_ports} & {*other.ranks_ports} | {*own.ranks_ports} & {other.port})[:1]:
            yield f"{name} has the port {port} too. A head takes vllm_replica_port and the next one: choose others."
        if own.unit and own.unit == other.unit:
            yield f"{name} has the unit {own.unit} too. Give each its own vllm_service_name."
        if own.patches and own.patches == other.patches:
            yield f"{name} patches {own.patches} too. Set vllm_install to beside for both."
    for index in own.gpus:
        sharing = {name: other.share for name, other in others.items() if index in other.gpus}
        if sharing and round(own.share + sum(sharing.values()), 6) > 1:
            yield (
                f"GPU {index} is also that of {' and '.join(sharing)}. Give each its own CUDA_VISIBLE_DEVICES in "
                "vllm_env, or values of gpu_memory_utilization that add up to 1 or less."
            )
            return


def refuse_neighbours(slot: Slot, own: Claim, facts: Mapping[str, Any]) -> None:
    """Those that are deployed already, whether or not they are in this run. A port or a unit in use shows by itself."""
    others = {}
    for other, release in _deployed(slot) if own.gpus else ():
        others[f"the server of {other.store.folder}"] = of(other, release, facts)
    refuse(HEADLINE, clashes(own, others))


def hand_over_accounts(slot: Slot) -> None:
    """Before a removal: an account that another server runs under becomes that one's to delete."""
    for other, release in _deployed(slot) if accounts.created(slot.store) else ():
        accounts.hand_over(slot.store, other.store, given(release.server).user)


def _deployed(slot: Slot) -> Iterator[tuple[Slot, Release]]:
    for store in neighbours.stores(slot.store):
        with suppress(FleetError):  # its damage is for its own runs to report
            other = Slot(store)
            release = other.kept_release(other.service.release)
            if release and release.server and release.server.argv:
                yield other, release
