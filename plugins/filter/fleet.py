# SPDX-License-Identifier: Apache-2.0
"""The playbooks' view of the whole fleet. Each filter takes host names, and most read those hosts' `vllm_outcome`."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Mapping

from ansible import context
from ansible.errors import AnsibleFilterError

from ..module_utils._base.errors import FleetError
from ..plugin_utils._fleet import report, rollout


def _over_outcomes(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(hosts: Iterable[str], hostvars: Mapping[str, Any], **options: Any) -> Any:
        try:
            return function({str(host): hostvars[host].get("vllm_outcome", {}) for host in hosts}, **options)
        except FleetError as error:
            raise AnsibleFilterError(str(error)) from None

    return wrapped


def all_hosts(hosts: Iterable[str]) -> str:
    """No task can refuse an empty inventory: under --limit, not even one on localhost would run."""
    only_reads = any(map(context.CLIARGS.get, ("syntax", "listhosts", "listtasks", "listtags")))
    if not (list(hosts) or only_reads):
        raise AnsibleFilterError(
            "The inventory has no host, so nothing was done. List your nodes in it, or name another with -i. "
            "If it could not be read, the warnings above say why."
        )
    return "all"


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {
            "all_hosts": all_hosts,
            "rollout_plan": _over_outcomes(rollout.plan),
            "rollout_advance": _over_outcomes(rollout.advance),
            "rollback_time": _over_outcomes(rollout.rollback_time),
            "fleet_report": _over_outcomes(report.build),
        }
