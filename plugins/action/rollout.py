# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

import os
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Iterator

from ansible.errors import AnsibleConnectionFailure, AnsibleError

from ..module_utils._base.errors import FleetError
from ..module_utils._operations import calls
from ..module_utils._records.calls import Cause
from ..plugin_utils._actions.action import SEE_RESULT, NodeAction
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
UNTOUCHED = ("unchanged", "skipped", "held", "rehearsed", "baked")  # results that no history needs


class ActionModule(NodeAction):
    """Runs one step, which is a method of the fleet, of a host's verb or of its turn.

    A host's failure is noted in its outcome, and only the last step fails.
    """

    module = "rollout"
    checks_variables = False  # a variable that is refused is a failure like any other

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        self.ledger, step = Ledger(), args.get("step", "begin")
        if step == "report":
            fleet = self._fleet("ansible_play_hosts_all")
            return report.build(fleet.nodes, fleet.plan, self.variables)
        if hasattr(Fleet, step):
            return dict(getattr(self._fleet("ansible_play_batch"), step)())
        node = self.ledger.outcome(self.host) or Outcome(self.host)
        if "verb" in args or step == "note":
            if "verb" in args or not node.awaits_model:  # a model that fails to come is a failure of its deploy
                node = Outcome(self.host, args.get("verb", ""), self._task._uuid, self.address)
            node.awaits_model, node.may_be_off = False, bool(self.task_vars.get("vllm_server_may_be_off"))
            with self._noting_failure(node):
                return report.note(node, self._in_full(args["result"])) if step == "note" else self._begin(node, step)
            return {}
        if step == "outcome":
            return self._end(node)
        result: Result = {}
        with self._noting_failure(node):
            result = self._take_step(node, step, args.get("failure")) if node.settings else None
        shown = report.variable(node, self.ledger.plan())
        return {**shown, **self._hook_due(node), **({"skipped": True} if result is None else result)}

    def _fleet(self, hosts: str) -> Fleet:
        return Fleet(self.ledger, self.task_vars, self.task_vars[hosts], self.check_mode)

    def _begin(self, node: Outcome, step: str) -> dict[str, Any]:
        kind = VERBS[node.verb]
        self.variables.check()
        node.settings = settings.read(self.variables, kind.reads)
        self._check_hooks(node.settings)
        verb = kind(node, Link(self, node, kind.has_secrets, reconnects=False), self.ledger)
        node.may_be_off = verb.may_be_off
        return getattr(verb, step)() or {}

    def _take_step(self, node: Outcome, step: str, hook_failure: str | None) -> Result:
        kind = VERBS[node.verb]
        verb = kind(node, Link(self, node, kind.has_secrets, reconnects=True), self.ledger)
        moving = Moving(verb)
        moving.after_hook(self.ledger.pop_unreachable(self.host) or hook_failure)
        result: Result = getattr(verb if hasattr(verb, step) else moving, step)()
        return result

    def _in_full(self, result: dict[str, Any]) -> dict[str, Any]:
        return {**result, **self.kept_failure()} if result.get("msg") == SEE_RESULT else result

    def _end(self, node: Outcome) -> dict[str, Any]:
        """Tell the node's history and Prometheus how it has ended. The report says why a host fails."""
        shown = report.variable(node, self.ledger.plan())
        if node.settings and node.progress is not Progress.UNREACHABLE:
            self._note_ending(node, shown["result"])
            try:
                if node.snapshot or node.progress is Progress.DONE:
                    scrape_targets.keep_up(self, node.settings.state_dir)
            except FleetError as error:
                return {"failed": True, "msg": f"The list for Prometheus was not updated. {error}"}
        return {"failed": True, "msg": SEE_RESULT} if node.failure else shown

    def _note_ending(self, node: Outcome, result: str) -> None:
        kind = VERBS[node.verb]
        has_touched = node.noted is not None or (kind.intent and result not in UNTOUCHED)
        if has_touched and result not in (node.noted, "removed") and not self.check_mode:
            with suppress(FleetError, AnsibleError):  # for the reason that has failed the run
                verb = kind(node, Link(self, node, has_secrets=False, reconnects=False), self.ledger)
                verb.link.ask(calls.note, verb.event(result))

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
            why = wording.headline(node.failure.then or node.failure.message)
            if node.may_be_off and node.progress is Progress.UNREACHABLE and not node.snapshot:
                self.say("no connection", color="yellow")  # which is no failure if it is stopped
            else:
                self.say(f"failed: {why}" if self._display.verbosity else f"failed. {SEE_RESULT}", color="red")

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
        is_last_move = node.stop if node.failure else not verbs.of(node).starts
        return {
            "hook": given.tasks_of(hook) if hook and given else None,
            "routing": hook.value if hook and given and given.router_host else None,
            "stays_out": bool(hook and is_last_move),
            "hooks_are_heard": self.ledger.listens_for_hooks,
        }
