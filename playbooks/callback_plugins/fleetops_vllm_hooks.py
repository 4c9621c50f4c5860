# SPDX-License-Identifier: Apache-2.0
"""Tells the rollout that a hook's task could not connect. Ansible loads it by itself, as it lies beside the playbooks.

Such a task skips `rescue`, and ends the run if no other host is left. So hooks run with `ignore_unreachable`, after
which only a callback still learns of it.
"""

from __future__ import annotations

from typing import Any

from ansible.plugins.callback import CallbackBase
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout.ledger import Ledger


class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "fleetops_vllm_hooks"
    CALLBACK_NEEDS_ENABLED = False

    def v2_playbook_on_play_start(self, play: Any) -> None:
        Ledger().listen_for_hooks()

    def v2_runner_on_unreachable(self, result: Any) -> None:
        # ansible-core 2.19 has renamed these.
        task, host, details = (
            getattr(result, name, None) or getattr(result, f"_{name}") for name in ("task", "host", "result")
        )
        if _is_ignored_by_us(task):
            first = next((each for each in details.get("results", []) if each.get("unreachable")), details)
            where = task.delegate_to or host.get_name()
            Ledger().note_unreachable(host.get_name(), f"No connection to {where}: {first.get('msg', '')}")


def _is_ignored_by_us(task: Any) -> bool:
    """A hook may itself say that a host can be unreachable."""
    while task is not None:
        written = task.get_ds()
        if isinstance(written, dict) and "ignore_unreachable" in written:
            return "hooks_are_heard" in str(written["ignore_unreachable"])
        task = task._parent
    return False
