#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: release
short_description: Move a node's release through its phases
version_added: 0.1.0
description:
  - Each O(state) is one step of a rollout, and is recorded durably on the node, so a run that dies is finished by the
    next one.
  - This is for a rollout of your own. The roles take the same steps through M(fleetops.vllm.rollout), which also keeps
    two runs apart, and watches the new server.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.edits
  - fleetops.vllm.options.secrets
attributes:
  check_mode:
    description: Can run in check mode.
    support: partial
    details: O(state=earlier) and O(state=absent) predict. The others are skipped.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
options:
  state:
    description: The step.
    type: str
    required: true
    choices:
      rehearsed: Try the staged release in child processes, while the old server keeps serving.
      draining: Note that the node is being taken out of service.
      started: Drain, stop, commit and start, as one locked operation that outlives its connection.
      verified: Note that M(fleetops.vllm.health) has passed, which makes this the last good release.
      in_service: Note that the node is back in service, and collect old releases.
      earlier: Stage the release that the node served at O(as_of).
      last_good: Stage the last good release, after O(release) has failed.
      absent: Stop the service, restore the vendor's files, and delete what the collection made.
  release:
    description: The id from M(fleetops.vllm.stage).
    type: str
  timeout:
    description: Seconds that each child process of a rehearsal, or each self-test, may take.
    type: float
    default: 600
  first_of_kind:
    description: Whether this node's GPU may meet an untried kernel while its old server still runs.
    type: bool
    default: true
  drain_timeout:
    description: Seconds to wait for running and waiting requests. V(0) does not wait.
    type: float
    default: 0
  label:
    description: For O(state=started) and O(state=verified), the deploy's name across the fleet.
    type: str
  time:
    description: With O(label), when the deploy began, in seconds since the epoch.
    type: float
  speed:
    description: For O(state=verified), what M(fleetops.vllm.health) measured.
    type: dict
  as_of:
    description: For O(state=earlier), a time in seconds since the epoch. Deploys after it are undone.
    type: float
  roots:
    description: For O(state=absent), the node's vLLM roots, by which a lost state folder is told from none.
    type: list
    elements: path
    default: []
"""

EXAMPLES = r"""
- name: Rehearse the staged release
  fleetops.vllm.release:
    state: rehearsed
    release: "{{ staged.release }}"

- name: Remove the service
  fleetops.vllm.release:
    state: absent
"""

RETURN = r"""
release:
  description: The release that was staged.
  returned: for O(state=earlier) and O(state=last_good)
  type: str
todo:
  description: What remains for it, of V(start) and V(verify).
  returned: for O(state=earlier) and O(state=last_good)
  type: list
  elements: str
left_out:
  description: Optional kernels that did not build or do not load, each with its reason.
  returned: for O(state=rehearsed)
  type: list
  elements: str
untested:
  description: Kernels whose self-test waits until the old server has stopped.
  returned: for O(state=rehearsed)
  type: list
  elements: str
pid:
  description: The new server's process, or null.
  returned: for O(state=started)
  type: int
seconds:
  description: How long the C(stop), the C(commit) and the C(total) took on the node.
  returned: when O(state=started) starts a server
  type: dict
kept:
  description: The copies of hand-edited files that were replaced.
  returned: for O(state=started) and O(state=absent)
  type: list
  elements: str
"""

from typing import Any, Callable

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import EDITS, SECRETS, STATE_DIR, conclude
from ..module_utils._operations import acceptance, preparation, removal, revert, rollback, switch
from ..module_utils._records.service import act_at
from ..module_utils._slot import secrets
from ..module_utils._store import codec
from ..module_utils._store.store import Store
from ..module_utils._verify.snapshot import Patience

NEEDS = {
    "rehearsed": ["release"],
    "draining": [],
    "started": ["release", "label", "time"],
    "verified": ["release", "label", "time"],
    "in_service": ["release"],
    "earlier": ["as_of"],
    "last_good": ["release"],
    "absent": [],
}


def step(options: dict[str, Any], check_mode: bool) -> dict[str, Any]:
    if check_mode and options["state"] not in ("earlier", "absent"):
        return {"changed": False, "skipped": True, "msg": "This step does not run in check mode."}
    store, secret_env = Store(options["state_dir"]), secrets.unseal(options["secrets"])
    release, patience = options["release"], Patience()
    act = act_at(options["time"] or 0, options["label"] or "")
    start = switch.Switch(release, act, drain_timeout=options["drain_timeout"], self_test_timeout=options["timeout"])
    earlier = rollback.Rollback(act, options["as_of"], options["overwrite_edits"])
    absent = codec.decode(removal.Removal, options)
    steps: dict[str, Callable[[], dict[str, Any]]] = {
        "rehearsed": lambda: preparation.rehearse(store, release, options["first_of_kind"], options["timeout"]),
        "draining": lambda: switch.leave(store, None, None),
        "started": lambda: switch.switch(store, start, secret_env, None),
        "verified": lambda: acceptance.mark_verified(store, release, act, options["speed"]),
        "in_service": lambda: acceptance.mark_in_service(store, release),
        "earlier": lambda: rollback.stage_rollback(store, earlier, secret_env, patience, None, check_mode),
        "last_good": lambda: revert.stage_revert(store, revert.Revert(release), secret_env, patience, None),
        "absent": lambda: (
            removal.predict(store, absent, patience, None, True)
            if check_mode
            else removal.remove(store, absent, patience, None)
        ),
    }
    return steps[options["state"]]()


def main() -> None:
    spec = {
        **STATE_DIR,
        **EDITS,
        **SECRETS,
        "state": {"type": "str", "required": True, "choices": list(NEEDS)},
        "release": {"type": "str"},
        "timeout": {"type": "float", "default": 600},
        "first_of_kind": {"type": "bool", "default": True},
        "drain_timeout": {"type": "float", "default": 0},
        "label": {"type": "str"},
        "time": {"type": "float"},
        "speed": {"type": "dict"},
        "as_of": {"type": "float"},
        "roots": {"type": "list", "elements": "path", "default": []},
    }
    required = [("state", state, names) for state, names in NEEDS.items() if names]
    module = AnsibleModule(spec, required_if=required, supports_check_mode=True)
    conclude(module, lambda: step(module.params, module.check_mode))


if __name__ == "__main__":
    main()
