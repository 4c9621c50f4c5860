# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

import time
from typing import Any

from ..module_utils._base.errors import given
from ..module_utils._store import codec
from ..module_utils._verify.examination import Findings
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._inputs import libraries, settings
from ..plugin_utils._judge import verification
from ..plugin_utils._packs import checks


class ActionModule(NodeAction):
    module = "health"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        libraries.require("jmespath")
        args = {**args, "agreement": settings.value_of("agreement", args.get("agreement", True)).value}
        chosen = None if args.get("checks") is None else checks.resolve(args["checks"])
        began, first = time.monotonic(), self.call({**args, "step": "wait", "checks": None})
        findings, limits = codec.decode(Findings, first["findings"]), codec.decode(verification.Limits, first["limits"])
        asked = verification.choose(given(findings.brief), chosen)
        warnings: list[object] = []

        def ask(pid: int | None, timeout: float) -> Findings:
            answer = self.call({**args, "step": "ask", "checks": asked, "pid": pid, "ready_timeout": timeout})
            warnings.extend(answer.get("warnings", []))
            return codec.decode(Findings, answer["findings"])

        if findings.ready:
            findings = ask(findings.pid, limits.ready_timeout)
        findings = verification.wait(findings, ask, self.say, began, limits.ready_timeout)
        passed = verification.conclude(findings, asked, limits)
        measured = {"speed": findings.speed, "agreement": codec.encode(findings.agreement)}
        return {"changed": False, "release": findings.release, "passed": passed, "warnings": warnings, **measured}
