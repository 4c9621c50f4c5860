# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any, Callable, Iterable

from ansible import context
from ansible.errors import AnsibleFilterError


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
        return {"all_hosts": all_hosts}
