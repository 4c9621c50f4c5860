# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

import time
from typing import Any

from ansible.utils.display import Display

from ..module_utils._base.errors import FleetError, refuse
from ..plugin_utils import libraries
from ..plugin_utils._health import checks, judge
from ..plugin_utils.action import NodeAction


class ActionModule(NodeAction):
    module = "health"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        libraries.require("jmespath")
        chosen = None if args.get("checks") is None else checks.resolve(args["checks"])
        ready, limits = self._wait(args)
        if chosen is None:
            chosen = checks.resolve(["default"]) if ready["server"]["is_legacy"] else ready["checks"]
        chosen = [check for check in chosen + ready["pack_checks"] if checks.applies(check, ready["server"])]

        asked = self.call({**args, "step": "ask", "checks": chosen, "pid": ready["pid"]})
        problems = [problem for pair in zip(chosen, asked["answers"]) for problem in judge.failures(*pair)]
        problems += asked["problems"]
        if asked["speed"]:
            problems += judge.speed_problems(asked["speed"], asked["last_good_speed"], limits)
        try:
            refuse(f"Release {ready['release']} failed verification, although /health answered 200:", problems)
        except FleetError as error:
            raise FleetError(f"{error}\nThe end of its log:\n{asked['log']}", **error.details) from None
        passed = [check["name"] for check in chosen]
        return {"changed": False, "release": ready["release"], "passed": passed, "speed": asked["speed"]}

    def _wait(self, args: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The node returns every few seconds, so that the operator sees signs of life."""
        began = time.monotonic()
        state = self.call({**args, "step": "wait", "checks": None})
        limits = state["limits"]
        while not state["ready"]:
            waited = time.monotonic() - began
            if waited >= limits["ready_timeout"]:
                raise FleetError(
                    f"The server was not ready after {waited:.0f} s. If it was still loading, raise "
                    f"vllm_ready_timeout.\nThe end of its log:\n{state['log']}"
                )
            last_line = state["log"].rpartition("\n")[2][:160]
            Display().display(f"[{self.host}] loading, {waited:.0f} s: {last_line}")
            remaining = limits["ready_timeout"] - waited
            state = self.call({**args, "step": "wait", "checks": None, "pid": state["pid"], "ready_timeout": remaining})
        return state, limits
