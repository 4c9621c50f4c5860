"""Verifies a node's server outside a rollout."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from ...module_utils._base.errors import given
from ...module_utils._slot import secrets
from ...module_utils._store import codec
from ...module_utils._verify.examination import Findings, Questions
from .._inputs import libraries
from .._judge import verification
from .._judge.verification import Limits, Trusted
from .._packs import checks
from .action import NodeAction

_VARIABLES = ("state_dir", "checks", "ready_timeout", "request_timeout", "min_tokens_per_second", "max_slowdown")


class HealthAction(NodeAction):
    module = "health"
    checks_variables = False

    def options_of_the_inventory(self) -> dict[str, Any]:
        self.variables.check()
        names = (*_VARIABLES, "agreement", "agreement_limit", "expect_change", "reference")
        return {**{name: self.variables[f"vllm_{name}"] for name in names}, "secrets": self.variables.sealed()}

    def options_of_the_task(self, args: dict[str, Any]) -> dict[str, Any]:
        return {**args, "secrets": None if args.get("secrets") is None else secrets.seal(args["secrets"])}

    def verify(self, options: dict[str, Any], trusted: Trusted, records: bool = False) -> tuple[Findings, list[str]]:
        """Also returns the names of the checks that have passed."""
        libraries.require("jmespath")
        chosen = None if options.get("checks") is None else checks.resolve(options["checks"])
        options = {name: value for name, value in options.items() if value is not None and name != "checks"}
        self.warnings: list[object] = []

        def ask(questions: Questions) -> Findings:
            answer = self.call({**options, "questions": codec.encode(questions)})
            self.warnings += answer.get("warnings", [])
            return codec.decode(Findings, answer["findings"])

        began, first = time.monotonic(), self.call(options)  # the node has read the options, and only waits
        findings, questions = codec.decode(Findings, first["findings"]), codec.decode(Questions, first["questions"])
        asked = verification.choose(given(findings.brief), chosen)
        questions = replace(questions, checks=asked, pid=findings.pid, records=records)
        findings = verification.wait(ask(questions) if findings.ready else findings, questions, ask, self.say, began)
        limits = Limits(questions.ready_timeout, questions.min_tokens_per_second, questions.max_slowdown)
        return findings, verification.conclude(findings, asked, limits, trusted)
