#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: stage
short_description: Compute a release on a node, and say what remains to be done
version_added: 0.1.0
description:
  - Sends what the node lacks in one archive, checks the pins, and computes the release's files into the store.
    Neither the live files nor the server are touched.
  - A release is all that decides what the node serves, and its id is a hash of that. Secrets and checks are no
    part of it.
  - The roles call this module. Use them unless you are building a rollout of your own.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.packs
  - fleetops.vllm.options.edits
  - fleetops.vllm.options.retention
  - fleetops.vllm.options.secrets
  - fleetops.vllm.options.patience
  - fleetops.vllm.options.predicts
options:
  node:
    description: The facts from M(fleetops.vllm.node_info). Without them, this call probes the node itself.
    type: dict
  python:
    description: Without O(node), the interpreter that runs vLLM, as for M(fleetops.vllm.node_info).
    type: path
  model:
    description: Without O(server), the folder on the node that the packs' C(model:) targets are in.
    type: str
  install:
    description: V(beside) builds the release's packages in O(state_dir), and only reads the vendor's install.
    type: str
    choices: [in_place, beside]
    default: in_place
  runtime:
    description:
      - As for M(fleetops.vllm.runtime). The release runs on that environment, which is made first if the node lacks it.
      - It implies O(install=beside), and O(python) is the interpreter that the environment is made from.
    type: dict
  preflight:
    description: Without O(node), whether to refuse a node that is not ready, as M(fleetops.vllm.node_info) can.
    type: bool
    default: true
  run:
    description: Set by M(fleetops.vllm.rollout), which is refused while another run holds the node. Leave it unset.
    type: dict
  command:
    description: A server's command line, as text or a list of words. It adds to O(python), O(env) and O(server).
    type: raw
    version_added: 0.2.0
  model_copy:
    description: The C(path) and C(name) from M(fleetops.vllm.model), in place of O(server.model).
    type: dict
    version_added: 0.2.0
  model_hashes:
    description: Set by the action plugin, from the node that has read those files. Leave it unset.
    type: dict
  payload_ref:
    description: Replaces the C(ref) of the git payloads, which must then come from one repository.
    type: str
  payload_commits:
    description: An earlier run's RV(payloads). Each git payload must be listed, and is taken at the listed commit.
    type: list
    elements: dict
  kernels:
    description: How kernels are built.
    type: dict
    suboptions:
      toolchain:
        description: V(host), V(nvcc) or V(corex). The default follows the node's platform.
        type: str
      arch:
        description: The GPU architectures to build for. The default is those of the node's GPUs.
        type: raw
      jobs:
        description: The most compilers to run at once. Cores and free memory cap it too.
        type: raw
  server:
    description: The server. Without it, the release is files and kernels only.
    type: dict
    suboptions:
      model:
        description: The model's folder on the node, or its name on a hub.
        type: str
      args:
        description: The server's flags.
        type: dict
        required: true
      host:
        description: The address to listen on.
        type: str
        required: true
      port:
        description: The port to listen on.
        type: int
        required: true
      allow_unauthenticated:
        description: Allow an address other than loopback without a key.
        type: bool
        required: true
      manager:
        description: What runs the server. V(baked) is an image whose entry point is the launcher.
        type: str
        choices: [auto, systemd, process, baked]
        required: true
      name:
        description: The systemd unit's name.
        type: str
        required: true
      user:
        description: The server's account.
        type: str
      hang_timeout:
        description: Seconds after which a server that has requests and makes no progress is restarted. V(0) never is.
        type: int
        default: 0
      rank:
        description: Set by the role, to the node's place in a server over several nodes. Leave it unset.
        type: dict
      stop_timeout:
        description: Seconds between SIGTERM and SIGKILL.
        type: int
        required: true
  legacy:
    description: A hand-started server that the first deploy replaces, and returns to if it fails.
    type: dict
    suboptions:
      stop:
        description: The shell command that stops it.
        type: str
      start:
        description: The shell command that starts it.
        type: str
      port:
        description: Its port, if that is not the new server's.
        type: int
  checks:
    description: The checks that verify this release, beyond the packs' own. Each is a shipped check's name, or a check.
    type: list
    elements: raw
    default: []
  forbid_log:
    description: Texts that must not be in the server's log, beyond the collection's and the packs' own.
    type: list
    elements: str
    default: []
  require_log:
    description: Texts that must be in the server's log, beyond the packs' own.
    type: list
    elements: str
    default: []
  allow_log:
    description: A line of the log that has one of these texts is never forbidden.
    type: list
    elements: str
    default: []
  force:
    description: Restart the server even if it runs this release already, or could not revert after a failure.
    type: bool
    default: false
"""

EXAMPLES = r"""
- name: Probe the node
  fleetops.vllm.node_info:
  register: probe

- name: Stage files and kernels
  fleetops.vllm.stage:
    node: "{{ probe.node }}"
    packs: [honor_host, hot_path]
  register: staged
"""

RETURN = r"""
release:
  description: The release's id.
  returned: success
  type: str
previous:
  description: The release that is committed now, or null.
  returned: success
  type: str
latest:
  description: The last deploy that the node took or began, as M(fleetops.vllm.status_info) shows one, or null.
  returned: success
  type: dict
todo:
  description: What remains, of V(build), V(rehearse), V(start) and V(verify). Empty if the node is right already.
  returned: success
  type: list
  elements: str
reasons:
  description: Why anything remains.
  returned: success
  type: list
  elements: str
differences:
  description: What differs from the committed release, such as a pack, a flag, a variable, the model or a file.
  returned: success
  type: list
  elements: str
node:
  description: The node's facts.
  returned: success
  type: dict
changes:
  description: The files that the commit will change, without kernels that are yet to be built.
  returned: success
  type: list
  elements: dict
drift:
  description: Managed files that something else has changed, as C(path) and C(kind).
  returned: success
  type: list
  elements: dict
kernels:
  description: The release's kernels, each with C(name), its cache C(key) and C(built).
  returned: success
  type: list
  elements: dict
payloads:
  description: The git payloads, each with C(git), C(ref) and the C(commit) that was taken.
  returned: success
  type: list
  elements: dict
cached:
  description: The keys in the node's kernel cache.
  returned: success
  type: list
  elements: str
not_taken:
  description: What the packs' scripts wrote outside the packages and the model. Empty unless files change.
  returned: success
  type: list
  elements: str
left_out:
  description: Optional kernels that failed, each with its reason.
  returned: success
  type: list
  elements: str
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.module import EDITS, PACKS, PATIENCE, RETENTION, SECRETS, conclude
from ..module_utils._operations import preflight
from ..module_utils._operations import stage as staging
from ..module_utils._probe import node
from ..module_utils._records import needs
from ..module_utils._records.needs import Lacking, Need, Needs
from ..module_utils._records.request import Request
from ..module_utils._runtime import environments
from ..module_utils._slot import secrets
from ..module_utils._slot.holder import Run
from ..module_utils._store import codec
from ..module_utils._store.store import Store
from ..module_utils._supervisor.registry import BY_NAME
from ..module_utils._verify.snapshot import Patience

SERVER = {
    "model": {"type": "str"},
    "args": {"type": "dict", "required": True},
    "host": {"type": "str", "required": True},
    "port": {"type": "int", "required": True},
    "allow_unauthenticated": {"type": "bool", "required": True},
    "manager": {"type": "str", "choices": ["auto", "systemd", "process", "baked"], "required": True},
    "name": {"type": "str", "required": True},
    "user": {"type": "str"},
    "stop_timeout": {"type": "int", "required": True},
    "hang_timeout": {"type": "int", "default": 0},
    "rank": {"type": "dict"},
}
KERNELS = {"toolchain": {"type": "str"}, "arch": {"type": "raw"}, "jobs": {"type": "raw"}}
LEGACY = {"stop": {"type": "str"}, "start": {"type": "str"}, "port": {"type": "int"}}


def probed(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the node's facts."""
    facts, server = options["node"] or node.observe(options["python"], options["env"]), options["server"]
    if server:
        model, args = preflight.model_and_args(facts, server["model"] or None, server["args"])
        server = {**server, "model": model, "args": args}
    if options["preflight"] and not options["node"]:
        is_served = server and (server["manager"] == "auto" or BY_NAME[server["manager"]].serves_here)
        model, args = (server["model"], server["args"]) if is_served else (None, {})
        preflight.refuse_unready(facts, model, args, options["env"], options["state_dir"])
    return {**options, "node": facts, "server": server}


def stage(options: dict[str, Any], check_mode: bool, diff: bool) -> dict[str, Any]:
    if options["runtime"]:
        base = environments.base_python(options["python"], options["env"])
        environment = environments.of_lock(Store(options["state_dir"]), options["runtime"]["digest"], base)
        if not environment.is_ready():
            if check_mode:
                return staging.without_environment(environment.store, codec.decode(Patience, options))
            raise Lacking(Needs(Need.ENVIRONMENT, "The node lacks the lock's environment. Run again."))
        options = {**options, "python": environment.python, "environment": environment.name}
    request = codec.decode(Request, probed(options))
    run = codec.decode(Run, options["run"]) if options["run"] else None
    secret_env, patience = secrets.unseal(options["secrets"]), codec.decode(Patience, options)
    return staging.stage(request, secret_env, patience, run, check_mode, diff)


def main() -> None:
    spec = {
        **PACKS,
        **EDITS,
        **RETENTION,
        **SECRETS,
        **PATIENCE,
        "node": {"type": "dict"},
        "python": {"type": "path"},
        "model": {"type": "str"},
        "install": {"type": "str", "choices": ["in_place", "beside"], "default": "in_place"},
        "runtime": {"type": "dict"},
        "preflight": {"type": "bool", "default": True},
        "run": {"type": "dict"},
        "command": {"type": "raw"},
        "model_copy": {"type": "dict"},
        "model_hashes": {"type": "dict"},
        "payload_ref": {"type": "str"},
        "payload_commits": {"type": "list", "elements": "dict"},
        "kernels": {"type": "dict", "options": KERNELS},
        "server": {"type": "dict", "options": SERVER},
        "legacy": {"type": "dict", "options": LEGACY},
        "checks": {"type": "list", "elements": "raw", "default": []},
        "forbid_log": {"type": "list", "elements": "str", "default": []},
        "require_log": {"type": "list", "elements": "str", "default": []},
        "allow_log": {"type": "list", "elements": "str", "default": []},
        "force": {"type": "bool", "default": False},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: needs.answer(lambda: stage(module.params, module.check_mode, module._diff)))


if __name__ == "__main__":
    main()
