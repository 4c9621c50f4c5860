# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

import os
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterator

from ansible.errors import AnsibleConnectionFailure, AnsibleError

from ..module_utils._base.errors import FleetError
from ..module_utils._records.calls import Cause
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._compare.comparing import Compare
from ..plugin_utils._inputs import settings
from ..plugin_utils._reports import report, scrape_targets
from ..plugin_utils._rollout import verbs, wording
from ..plugin_utils._rollout.fleet import Fleet
from ..plugin_utils._rollout.ledger import Ledger
from ..plugin_utils._rollout.link import Link
from ..plugin_utils._rollout.moving import Moving
from ..plugin_utils._rollout.outcome import Outcome, Progress
from ..plugin_utils._rollout.verbs import Result

VERBS: dict[str, type[verbs.Verb]] = {**verbs.VERBS, "compare": Compare}


class ActionModule(NodeAction):
    """Runs one step, which is a method of the fleet, of a host's verb or of its turn.

    A host's failure is noted in its outcome, and only the last step fails.
    """

    module = "rollout"
    takes_inputs = False  # a secret or a variable that is refused is a failure like any other

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        self.ledger, step = Ledger(), args.get("step", "begin")
        if step == "report":
            fleet = self._fleet("ansible_play_hosts_all")
            return report.build(fleet.nodes, fleet.plan)
        if hasattr(Fleet, step):
            return dict(getattr(self._fleet("ansible_play_batch"), step)())
        if step in ("begin", "note"):
            node = Outcome(self.host, args.get("verb", ""))
            with self._noting_failure(node):
                return self._begin(node) if step == "begin" else report.note(node, args["result"])
            return {}
        node = self.ledger.outcome(self.host) or Outcome(self.host)
        if step == "outcome":
            return self._end(node)
        result: Result = {}
        with self._noting_failure(node):
            result = self._take_step(node, step, args.get("failure")) if node.settings else None
        shown = report.variable(node, self.ledger.plan())
        return {**shown, **self._hook_due(node), **({"skipped": True} if result is None else result)}

    def _fleet(self, hosts: str) -> Fleet:
        return Fleet(self.ledger, self.task_vars, self.task_vars[hosts], self.check_mode)

    def _begin(self, node: Outcome) -> dict[str, Any]:
        verb = VERBS[node.verb]
        self.variables.check()
        node.settings = settings.read(self.variables, verb.reads)
        self._check_hooks(node.settings)
        return verb(node, Link(self, node, verb.has_secrets, reconnects=False), self.ledger).begin() or {}

    def _take_step(self, node: Outcome, step: str, hook_failure: str | None) -> Result:
        kind = VERBS[node.verb]
        verb = kind(node, Link(self, node, kind.has_secrets, reconnects=True), self.ledger)
        moving = Moving(verb)
        moving.after_hook(self.ledger.pop_unreachable(self.host) or hook_failure)
        result: Result = getattr(verb if hasattr(verb, step) else moving, step)()
        return result

    def _end(self, node: Outcome) -> dict[str, Any]:
        failures = [node.failure.message, node.failure.then] if node.failure else []
        has_news = node.progress is Progress.DONE or (node.snapshot and node.progress is not Progress.UNREACHABLE)
        try:
            if has_news and node.settings:
                scrape_targets.keep_up(self, node.settings.state_dir)
        except FleetError as error:
            failures.append(f"The list for Prometheus was not updated. {error}")
        if failures:
            return {"failed": True, "msg": "\n\nThen: ".join(filter(None, failures))}
        return report.variable(node, self.ledger.plan())

    @contextmanager
    def _noting_failure(self, node: Outcome) -> Iterator[None]:
        before = node.failure and replace(node.failure)
        try:
            yield
        except FleetError as error:
            node.fail(str(error), Cause.SERVER if error.details.get("unwell") else Cause.STEP)
        except AnsibleConnectionFailure as error:
            node.lose(f"No connection to {self.host}: {error}")
        except AnsibleError as error:  # such as a wrong password for `become`
            node.fail(str(error))
        self.ledger.save(node)
        if node.failure and node.failure != before:
            self.say(f"failed: {wording.headline(node.failure.then or node.failure.message)}", color="red")

    def _check_hooks(self, given: settings.Settings) -> None:
        """Ansible reads a hook only when it is due, and ends the whole run if it cannot."""
        for name in ("before_drain_tasks", "after_verify_tasks"):
            path = getattr(given, name)
            if not (path and os.path.isabs(path)):
                continue
            if not os.path.isfile(path):
                raise FleetError(f"vllm_{name} names {path}, which is no file on the controller. Correct it.")
            if not isinstance(self._loader.load_from_file(path) or [], list):
                raise FleetError(f"vllm_{name} names {path}, which is no list of tasks. Correct it.")

    def _hook_due(self, node: Outcome) -> dict[str, object]:
        """What hook.yml is to run now: the user's task file, and the router's."""
        hook, given = node.turn.hook, node.settings
        return {
            "hook": given.tasks_of(hook) if hook and given else None,
            "routing": hook.value if hook and given and given.router_host else None,
            "hooks_are_heard": self.ledger.listens_for_hooks,
        }
