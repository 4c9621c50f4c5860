"""Lists a host's server for Prometheus: for the scrape_target module, and at the end of a playbook."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ansible.utils.display import Display

from ...module_utils._operations.target import Target
from ...module_utils._store import codec
from .._reports import scrape_targets
from .action import NodeAction


class ScrapeAction(NodeAction):
    def list_server(self, args: dict[str, Any]) -> dict[str, Any]:
        found = self.call(args, "scrape_target")["target"]
        entry = self._entry(codec.decode(Target, found), args) if found else None
        file = Path(os.path.realpath(os.path.expanduser(args["path"])))
        changed = scrape_targets.update(file, self.host, entry, bool(self._task.check_mode))
        return {"changed": changed, "entry": entry}

    def _entry(self, target: Target, args: dict[str, Any]) -> scrape_targets.Entry | None:
        is_local = self._connection.transport == "local"
        of_host = "127.0.0.1" if is_local else str(self._play_context.remote_addr or self.host)
        address = args.get("address") or scrape_targets.address_of(target, of_host, is_local)
        if address is None:
            Display().warning(
                f"[{self.host}] Prometheus cannot reach a server on {target.address}, so it is not listed. "
                "Set vllm_host, or vllm_prometheus_address."
            )
            return None
        return scrape_targets.entry(self.host, target, str(address), args.get("labels") or {})
