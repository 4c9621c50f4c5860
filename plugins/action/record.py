# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from ..module_utils._base.errors import FleetError, given
from ..module_utils._verify import reference
from ..module_utils._verify.reference import Reference
from ..plugin_utils._actions.health_action import HealthAction
from ..plugin_utils._judge import remote
from ..plugin_utils._judge.verification import Trusted


class ActionModule(HealthAction):
    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        path, address = self._path(), self.variables["vllm_record_from"]
        reference.refuse_other_file(path)
        hosts = list(self.task_vars["ansible_play_hosts_all"])
        if address and self.host != hosts[0]:
            return {"changed": False, "note": {"result": "unchanged", "summary": "it was not asked"}}
        if not address and len(hosts) > 1:
            raise FleetError(f"A reference has one server's answers, and this run has {len(hosts)} hosts. Add -l NODE.")
        found = remote.record(address, self.variables["vllm_request_timeout"]) if address else self._of_node()
        changed = reference.write(path, found, self.check_mode)
        result = ("would change" if self.check_mode else "recorded") if changed else "unchanged"
        return {"changed": changed, "note": {"result": result, "summary": f"the answers of {found.source} in {path}"}}

    def _path(self) -> str:
        """The file that a deploy would read. A new one with a relative path lies in the working folder."""
        named: str | None = self.variables["vllm_reference"]
        if not named:
            raise FleetError("vllm_reference is not set. Name the file to write, as in -e vllm_reference=answers.json.")
        with suppress(FleetError):
            return self.find(named)
        return os.path.abspath(os.path.expanduser(named))

    def _of_node(self) -> Reference:
        options = {**self.options_of_the_inventory(), "agreement": True, "reference": None}
        findings, __ = self.verify(options, Trusted(), records=True)
        if findings.numbers is None:
            raise FleetError(
                f"{self.host} has no deployed server that takes requests. Name its address in vllm_record_from."
            )
        return reference.of(self.host, given(findings.model), findings.numbers.baseline)
