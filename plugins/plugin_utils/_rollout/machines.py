"""Several inventory names for one machine: each is a server of its own."""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Sequence

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._operations import claims
from .outcome import Outcome


def refuse_clashes(nodes: Sequence[Outcome], inventory: Collection[str]) -> None:
    """Fails each server that was to change, and is in another's way. The nodes say which machine they are on."""
    claimed = {node.host: node.prepared.claim for node in nodes if node.prepared and node.prepared.claim}
    by_machine: dict[str, list[str]] = defaultdict(list)
    for host, claim in claimed.items():
        by_machine[claim.machine].append(host)
    for node in nodes:
        if node.host in claimed and node.prepared and node.prepared.todo and not node.failure:
            own = claimed[node.host]
            others = {host: claimed[host] for host in by_machine[own.machine] if host != node.host}
            problems = list(claims.clashes(own, others))
            if own.taken_from and own.taken_from not in (node.host, *others) and own.taken_from in inventory:
                problems.append(
                    f"{own.state_dir} holds the server of {own.taken_from}, on another port or unit. Give each its own "
                    f"vllm_state_dir. If this is one server, take {own.taken_from} out of the inventory."
                )
            try:
                refuse(claims.HEADLINE, problems)
            except FleetError as error:
                node.fail(str(error))
