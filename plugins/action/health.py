# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from typing import Any

from ..module_utils._base.errors import FleetError, refuse
from ..module_utils._store import codec
from ..module_utils._verify.agreement import Agreement
from ..plugin_utils._actions.health_action import HealthAction
from ..plugin_utils._inputs import declared
from ..plugin_utils._judge import references
from ..plugin_utils._judge.verification import Trusted


class ActionModule(HealthAction):
    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        step = args.pop("step", None)
        peers = references.Peers(self.host, self.task_vars.get("ansible_play_hosts_all"), "verify")
        if step == "compare":
            return self._compare(peers, dict(self.task_vars["vllm_health_result"]))
        options = self.options_of_the_inventory() if step else self.options_of_the_task(args)
        for name in ("agreement", "agreement_limit"):
            variable = declared.variables()[f"vllm_{name}"]
            options[name] = variable.typed(options.get(name, variable.default))
        file = references.chosen(options.pop("reference", None), bool(options["agreement"]), self.find)
        peers.forget()
        try:
            findings, passed = self.verify(options, Trusted(file, limit=options["agreement_limit"]))
        except FleetError as error:
            if step and error.details.get("stopped"):
                return {"changed": False, "note": {"result": "skipped", "summary": str(error)}}
            raise
        if findings.numbers:
            peers.add(findings.numbers)
        measured = {"speed": findings.speed, "agreement": codec.encode(findings.agreement)}
        measured |= {"heard": codec.encode(findings.heard)} if step else {}
        return {"changed": False, "release": findings.release, "passed": passed, "warnings": self.warnings, **measured}

    def _compare(self, peers: references.Peers, result: dict[str, Any]) -> dict[str, Any]:
        """Once every node has answered."""
        own = peers.own()
        if own:
            found = codec.decode(Agreement, result["agreement"])
            problems = peers.against(own, found, self.variables["vllm_agreement_limit"])
            refuse(f"Release {result['release']} failed verification:", problems)
            result["agreement"] = codec.encode(found)
        return {
            name: result[name]
            for name in ("changed", "note", "release", "passed", "speed", "agreement", "heard")
            if name in result
        }
