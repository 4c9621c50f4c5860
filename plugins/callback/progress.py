# SPDX-License-Identifier: Apache-2.0

# The default callback's methods have no annotations, and its results changed their class in ansible-core 2.19.
# mypy: allow-untyped-calls

from __future__ import annotations

DOCUMENTATION = r"""
name: progress
type: stdout
short_description: Show a rollout's progress, and not its plumbing
version_added: 0.2.0
description:
  - Ansible's default output, without the collection's own includes, planning steps and C(ok) lines.
  - Your own tasks and hooks are shown as usual. With C(-v), everything is.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - ansible.builtin.default_callback
  - ansible.builtin.result_format_callback
requirements:
  - Set as C(stdout_callback) in the configuration.
"""

from typing import Any

from ansible.plugins.callback.default import CallbackModule as Default

from ..plugin_utils._actions.action import SEE_RESULT

PLUMBING = ("include_tasks", "set_stats", "validate_argument_spec", "rollout", "model")
NOTES_FAILURE = {"name": "fleetops.vllm.vllm_server", "tasks_from": "failed"}  # how our playbooks include that
HEADED = ("begin", "switch", "list")  # the steps that print lines of progress
HEADED_FOR_ENDS = ("begin", "stop_head")


class CallbackModule(Default):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "stdout"
    CALLBACK_NAME = "fleetops.vllm.progress"
    _verb = ""

    def _is_plumbing(self, task: Any) -> bool:
        role = task._role.get_name() if task._role else ""
        is_ours = role.startswith("fleetops.vllm.") or task.action == "fleetops.vllm.rollout"
        is_plumbing = (is_ours and task.action.rpartition(".")[2] in PLUMBING) or task.args == NOTES_FAILURE
        return is_plumbing and not self._display.verbosity

    def v2_playbook_on_task_start(self, task: Any, is_conditional: bool) -> None:
        if not self._is_plumbing(task):
            super().v2_playbook_on_task_start(task, is_conditional)
            return
        self._last_task_name = task.name
        self._verb = task.args.get("verb", self._verb)
        headed = HEADED_FOR_ENDS if self._verb in ("stop", "remove") else HEADED
        if task.action.startswith("fleetops.vllm.") and task.args.get("step", "begin") in headed:
            self._print_task_banner(task)

    def v2_runner_on_ok(self, result: Any) -> None:
        if not self._is_plumbing(_task_of(result)):
            super().v2_runner_on_ok(result)
        else:
            self._handle_warnings(_details_of(result))

    def v2_runner_on_failed(self, result: Any, ignore_errors: bool = False) -> None:
        if _details_of(result).get("msg") != SEE_RESULT or self._display.verbosity:
            super().v2_runner_on_failed(result, ignore_errors)

    def v2_runner_on_skipped(self, result: Any) -> None:
        if not self._is_plumbing(_task_of(result)):
            super().v2_runner_on_skipped(result)

    def v2_runner_item_on_ok(self, result: Any) -> None:
        if not self._is_plumbing(_task_of(result)):
            super().v2_runner_item_on_ok(result)

    def v2_runner_item_on_skipped(self, result: Any) -> None:
        if not self._is_plumbing(_task_of(result)):
            super().v2_runner_item_on_skipped(result)

    def v2_playbook_on_include(self, included_file: Any) -> None:
        if not self._is_plumbing(included_file._task):
            super().v2_playbook_on_include(included_file)


def _details_of(result: Any) -> Any:
    return result.result if hasattr(result, "result") else result._result


def _task_of(result: Any) -> Any:
    return result.task if hasattr(result, "task") else result._task
