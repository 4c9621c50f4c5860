# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, Callable

from ansible.errors import AnsibleConnectionFailure, AnsibleError
from ansible.module_utils.parsing.convert_bool import boolean
from ansible.utils.display import Display

from ..module_utils._base.errors import FleetError
from ..module_utils._operations.calls import Address
from ..module_utils._operations.revert import Cause
from ..module_utils._records.service import Intent
from ..module_utils._slot import secrets
from ..module_utils._store import codec
from ..module_utils._verify.agreement import Agreement
from ..plugin_utils._actions.action import ModuleFailed
from ..plugin_utils._actions.scrape_action import ScrapeAction
from ..plugin_utils._compare.comparing import Comparing
from ..plugin_utils._inputs import command as command_options
from ..plugin_utils._inputs import settings
from ..plugin_utils._reports import report
from ..plugin_utils._rollout import runs, wording
from ..plugin_utils._rollout.fleet import Fleet
from ..plugin_utils._rollout.ledger import Ledger
from ..plugin_utils._rollout.link import Link
from ..plugin_utils._rollout.moving import Moving
from ..plugin_utils._rollout.moving_ranks import MovingRank
from ..plugin_utils._rollout.outcome import Note, Outcome, Progress
from ..plugin_utils._rollout.plan import Plan
from ..plugin_utils._rollout.preparing import Preparing
from ..plugin_utils._supply import kernels, stager


class ActionModule(ScrapeAction):
    """Runs one step. A host's failure is noted in its outcome, and only the last step fails."""

    module = "rollout"
    takes_inputs = False  # a secret or a variable that is refused is a failure like any other

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        ledger, step = Ledger(), args["step"]
        once: dict[str, Callable[[Fleet], dict[str, Any]]] = {
            "choose_rollback": Fleet.choose_rollback,
            "plan": lambda fleet: fleet.make_plan(
                bool(self._task.check_mode), self.task_vars.get("groups", {}).get("all", ())
            ),
            "next_turn": Fleet.next_turn,
            "report": lambda fleet: report.build(fleet.nodes, fleet.plan),
        }
        if step in once:
            everyone, playing = self.task_vars["ansible_play_hosts_all"], set(self.task_vars["ansible_play_hosts"])
            hosts = everyone if step == "report" else self.task_vars["ansible_play_batch"]
            return once[step](Fleet(ledger, hosts, [host for host in everyone if host not in playing]))

        begins = "settings" in args or step == "note"
        node, plan = (None if begins else ledger.outcome(self.host)) or Outcome(self.host), ledger.plan()
        if step == "outcome":
            unlisted = self._list_for_prometheus(node, args.get("prometheus") or {})
            failure = "\n\nThen: ".join(filter(None, (node.failure, node.second_failure, unlisted)))
            return {"failed": True, "msg": failure} if failure else report.variable(node, plan)
        failures = node.failure, node.second_failure
        result = self._guarded(node, lambda: self._step(node, plan, ledger, args))
        ledger.save(node)
        for before, now in zip(failures, (node.failure, node.second_failure)):
            if now and now != before:
                self.say(f"failed: {wording.headline(now)}", color="red")
        if begins:
            return result or {}
        hook = {**_due(node), "hooks_are_heard": ledger.listens_for_hooks}
        return {**report.variable(node, plan), **hook, **({"skipped": True} if result is None else result)}

    def _list_for_prometheus(self, node: Outcome, options: dict[str, Any]) -> str | None:
        """Only after a run that has looked at the server, or removed it. Returns why that failed."""
        has_news = node.progress is not Progress.UNREACHABLE and (node.snapshot or node.intent is Intent.REMOVE)
        if options.get("path") and node.settings and has_news:
            try:
                self.list_server({**options, "state_dir": node.settings.state_dir})
            except FleetError as error:
                return f"The list for Prometheus was not updated. {error}"
        return None

    def _guarded(self, node: Outcome, step: Callable[[], dict[str, Any] | None]) -> dict[str, Any] | None:
        try:
            return step()
        except FleetError as error:
            node.fail(str(error), Cause.SERVER if error.details.get("unwell") else Cause.STEP)
        except AnsibleConnectionFailure as error:
            node.lose(f"No connection to {self.host}: {error}")
        except AnsibleError as error:  # such as a wrong password for `become`
            node.fail(str(error))
        return {}

    def _step(self, node: Outcome, plan: Plan, ledger: Ledger, args: dict[str, Any]) -> dict[str, Any] | None:
        step = args["step"]
        if step == "note":
            return _note(node, args)
        if "settings" in args:
            self.check_variables()
            node.settings = settings.read({name: value for name, value in args["settings"].items() if name != "server"})
            if step not in ("status", "logs"):
                self._check_hooks(node.settings)
        if node.settings is None:
            return None
        if "variants" in args:  # which may override what the command says
            args["release"] = stager.spelled_out(self, {**args["release"], "packs": args["release"]["packs"] or []})
        self._node, self._secret_env = node, secrets.among(node.settings.env)
        sealed = self.sealed(args.get("secrets"), self._secret_env)
        run = replace(runs.this_run(self.task_vars), host=self.host)
        link = Link(self, run, node.settings, sealed, reconnects="settings" not in args)
        preparing, rank = (
            Preparing(node, plan, link, self._address(args)),
            MovingRank(node, plan, link, ledger.members(node)),
        )
        moving = rank if node.unit else Moving(node, plan, link)
        comparing, check_mode = Comparing(node, plan, link), bool(self._task.check_mode)
        hook_failure = ledger.pop_unreachable(self.host) or args.get("failure")
        if hook_failure and node.hook:
            moving.hook_failed(str(hook_failure))
        steps: dict[str, Callable[[], dict[str, Any] | None]] = {
            "status": preparing.status,
            "logs": preparing.logs,
            "stage": lambda: preparing.stage(args["release"], check_mode),
            "stage_rank": lambda: preparing.stage_rank(args["release"], check_mode, ledger),
            "read_history": preparing.read_history,
            "stage_rollback": lambda: preparing.stage_rollback(boolean(args["allow_unauthenticated"])),
            "stage_removal": preparing.stage_removal,
            "offer_kernels": preparing.offer_kernels,
            "build": preparing.build,
            "rehearse": preparing.rehearse,
            "leave": moving.leave,
            "hook_failed": lambda: {},  # noted above, like one that could not connect
            "switch": moving.switch,
            "settle": moving.settle,
            "aim": rank.aim,
            "stop_head": rank.stop_head,
            "start_rank": rank.start_rank,
            "verify_rank": rank.verify_rank,
            "admit": rank.admit,
            "stage_variants": lambda: comparing.prepare(
                args, len(self.task_vars["ansible_play_hosts_all"]), check_mode
            ),
            "borrow": lambda: comparing.borrow(ledger),
            "compare": lambda: comparing.run(args),
            "write_comparison": comparing.conclude,
            "watch": moving.watch,
            "close": lambda: moving.close(bool(args["is_complete"])),
        }
        return steps[step]()

    def stage(self, args: dict[str, Any]) -> dict[str, Any]:
        return stager.stage(self, args, bool(self._task.check_mode))

    def build(self, args: dict[str, Any]) -> dict[str, Any]:
        return kernels.build(self, args)

    def _address(self, args: dict[str, Any]) -> Address | None:
        if "settings" not in args:
            return None
        server = command_options.for_stage(args["settings"], ())["server"]
        return Address(str(server["host"]), int(server["port"]))

    def call(self, args: dict[str, Any], module: str | None = None) -> dict[str, Any]:
        """A step may make several calls, so what they have to say is passed on here."""
        if module == "stage":
            self._refuse_variants_secret(args.get("env") or {})
        try:
            result = super().call(args, module)
        except ModuleFailed as error:
            self._note(error.details)
            raise
        self._note(result)
        for warning in result.pop("node_warnings", []):
            Display().warning(f"[{self.host}] {warning}")
        return result

    def _note(self, result: dict[str, Any]) -> None:
        for note in result.pop("run_notes", []):
            self.say(note, color="yellow")
            self._node.notes.append(note)

    def _refuse_variants_secret(self, env: dict[str, Any]) -> None:
        """Only those of the inventory travel sealed."""
        if others := sorted(name for name, __ in secrets.among(env).items() - self._secret_env.items()):
            raise FleetError(f"A variant sets {', '.join(others)}, which is a secret. Put it in vllm_secret_env.")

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


def _due(node: Outcome) -> dict[str, str | None]:
    """What hook.yml is to run now: the user's task file, and the router's."""
    if not (node.hook and node.settings):
        return {"hook": None, "routing": None}
    return {"hook": node.settings.tasks_of(node.hook), "routing": node.settings.router_host and node.hook.value}


def _note(node: Outcome, args: dict[str, Any]) -> dict[str, Any]:
    """The result of a task of the playbook's own."""
    result = args["result"]
    message = str(result.get("msg") or "A task failed. Its error is above.")
    if "note" in result:
        node.note = codec.decode(Note, result["note"])
    if result.get("node_unreachable"):
        node.lose(message)
    elif result.get("failed"):
        node.fail(message)
    elif result.get("failure"):
        node.fail(result["failure"])
    elif "passed" in result:
        node.speed = result["speed"]
        summary = f"release {result['release']}: {', '.join(result['passed'])}{report.speed(node.speed)}"
        node.agreement = codec.decode(Agreement, result["agreement"]) if result["agreement"] is not None else None
        summary += report.agreement(node.agreement)
        node.note = Note("verified", summary, result["release"])
    elif node.note is None:
        written = ", ".join(result["written"])
        node.note = Note("pinned", written) if written else Note("unchanged", "pinned already")
    return {}
