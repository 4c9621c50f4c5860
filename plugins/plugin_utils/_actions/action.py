"""The base of our action plugins."""

# ActionBase's own methods have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import gc
import os
from functools import cached_property
from typing import Any

from ansible.errors import AnsibleConnectionFailure, AnsibleError
from ansible.plugins.action import ActionBase
from ansible.utils.display import Display

from ...module_utils._base.errors import FleetError
from .._base.board import Board
from .._inputs.variables import Variables

SEE_RESULT = "The result below says why."


class ModuleFailed(FleetError):
    """The node's module failed. `details` is the rest of its result."""


class NodeAction(ActionBase):
    """Calls the module of the same name.

    An unreachable host skips `rescue` and drops out of later plays, so a rollout could neither count nor report it.
    A lost connection is therefore an ordinary failure, marked `node_unreachable`.
    """

    module = ""
    rescues_unreachable = True
    checks_variables = True  # before it acts in one of our roles
    _supports_check_mode = True

    def run(self, tmp: str | None = None, task_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        # This worker ends with its task. Collecting would copy the pages that it shares with Ansible, and doubles the
        # time that Ansible takes to pack a module.
        gc.disable()
        self.task_vars = task_vars or {}
        self.host = self.task_vars.get("inventory_hostname", "")
        self._facts: dict[str, Any] = {}
        result: dict[str, Any] = super().run(tmp, task_vars)
        try:
            if self.checks_variables and self._is_in_our_role:
                self.variables.check()
            result.update(self.act(dict(self._task.args)))
            self._remove_tmp_path(self._connection._shell.tmpdir)
        except FleetError as error:
            result.update(error.details, failed=True, msg=str(error))
        except AnsibleConnectionFailure as error:
            if not self.rescues_unreachable:
                raise
            self.forget_connection()
            result.update(failed=True, node_unreachable=True, msg=f"No connection to {self.host}: {error}")
        return {**(self._failing(result) if result.get("failed") else result), **self._facts}

    def _failing(self, result: dict[str, Any]) -> dict[str, Any]:
        """Ansible shows a failure twice, and the task's source. Where a report follows, that alone says it."""
        if self._is_in_our_role:
            self._task._ds = None  # type: ignore[attr-defined]
        if not self.task_vars.get("vllm_server_reports") or self.module == "rollout":
            return result
        known = ("msg", "node_unreachable", "note")
        Board("failures").post("of", self.host, {name: result[name] for name in known if name in result})
        return {"failed": True, "msg": SEE_RESULT}

    def kept_failure(self) -> dict[str, Any]:
        return dict(Board("failures").read("of", self.host))

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        return self.call(args)

    @cached_property
    def variables(self) -> Variables:
        return Variables(self.task_vars, self._templar)

    @property
    def check_mode(self) -> bool:
        return bool(self._task.check_mode)

    @property
    def address(self) -> str | None:
        """At which Ansible reaches the host. None for the controller itself."""
        return None if self._connection.transport == "local" else str(self._play_context.remote_addr or self.host)

    @property
    def _is_in_our_role(self) -> bool:
        """A module in the user's own task reads no variable, and takes its options as they are."""
        return bool(self._task._role and self._task._role.get_name().startswith("fleetops.vllm."))

    def say(self, text: str, color: str | None = None) -> None:
        """A line of progress."""
        Display().display(f"[{self.host}] {text}", color=color)

    def call(self, args: dict[str, Any], module: str | None = None) -> dict[str, Any]:
        """One round trip."""
        name = f"fleetops.vllm.{module or self.module}"
        result: dict[str, Any] = self._execute_module(name, args, task_vars=self.task_vars)
        result.pop("invocation", None)  # the packs in full, which nobody wants to read
        if "ansible_facts" in result:  # the discovered interpreter, which the next call need not discover again
            self.task_vars.setdefault("ansible_facts", {}).update(result["ansible_facts"])
            self._facts = {"ansible_facts": result.pop("ansible_facts")}
        if result.pop("failed", False):
            raise ModuleFailed(result.pop("msg", "The module failed."), **result)
        return result

    def call_apart(self, args: dict[str, Any]) -> None:
        """From a worker's child: it prints nothing, leaves no file, and notices within seconds if the node is gone."""
        connection = self._connection
        Display()._final_q = None
        self.forget_connection()
        connection.set_option("pipelining", True)
        if connection.has_option("ssh_args"):  # a shared connection would keep its own, longer timeouts
            own = "-o ControlPath=none -o ServerAliveInterval=3 -o ServerAliveCountMax=2"
            connection.set_option("ssh_args", f"{own} {connection.get_option('ssh_args') or ''}")
        self.call(args)

    def find(self, path: str) -> str:
        """A relative path is looked up as `copy` does, then beside the inventory, then in the working folder."""
        try:
            return str(self._find_needle("files", path))
        except AnsibleError:
            folders = [str(folder) for folder in (self.task_vars.get("inventory_dir"), os.getcwd()) if folder]
        for folder in folders:
            if os.path.exists(os.path.join(folder, path)):
                return os.path.abspath(os.path.join(folder, path))
        raise FleetError(f"{path} is neither beside the playbook nor in {' or '.join(folders)}. Give its full path.")

    def forget_connection(self) -> None:
        """After it has failed. Otherwise Ansible would connect again, to clean up."""
        self._connection._shell.tmpdir = None

    def scratch(self, name: str) -> str:
        """A path in the task's temporary folder on the node."""
        shell = self._connection._shell
        return str(shell.join_path(shell.tmpdir or self._make_tmp_path(), name))

    def upload(self, local: str, name: str = "upload") -> str:
        """Copy a file into the task's temporary folder on the node, and return its path there."""
        remote = self.scratch(name)
        self._transfer_file(local, remote)
        if self._is_become_unprivileged():
            self._fixup_perms2((self._connection._shell.tmpdir, remote), execute=False)
        return remote
