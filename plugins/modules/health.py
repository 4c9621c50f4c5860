#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: health
short_description: Prove that a node's server answers correctly, from its release
version_added: 0.1.0
description:
  - Waits until the server is ready, and fails at once if its process dies.
  - Sends the checks' requests from the node itself, through no proxy, and judges the answers on the controller.
  - Then shows that the same process still answers, on the address that was asked for, that it and each worker run
    this release from the patched root, and that the log has no forbidden line.
  - Measures decode speed and time to first token.
  - Compares a new release's log-probabilities with the last good one's and with its own, and stores them for its
    successor. A server that is in service gets only short prompts, one at a time, and nothing is stored.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options
  - fleetops.vllm.options.secrets
  - fleetops.vllm.options.patience
  - fleetops.vllm.options.read_only
options:
  checks:
    description:
      - Shipped checks' names, and checks. The default is those that the release was staged with.
      - The checks of the release's packs always run too.
    type: list
    elements: raw
  release:
    description: The release that must be committed.
    type: str
  pid:
    description: The process that must answer. The default is the one that runs when the task begins.
    type: int
  min_tokens_per_second:
    description: Fail below this decode speed.
    type: float
  max_slowdown:
    description:
      - Fail if the decode speed is lower than the last good release's by more than this percentage.
      - By default, a new release with the same model and flags fails if it is five times as slow.
    type: float
  agreement:
    description: Whether to compare log-probabilities. V(serial) does, and sends a new release too one prompt at a time.
    type: raw
    default: true
  agreement_limit:
    description: The largest difference that passes. The default follows the dtype and the last good release's noise.
    type: float
  expect_change:
    description: Report a difference from the last good release, and do not fail on it.
    type: bool
    default: false
  reference:
    description: A file of trusted answers on the controller, as the C(record) playbook writes it. They must match.
    type: str
  step:
    description: Set by the role, whose variables then stand for the other options. Leave it unset.
    type: str
    choices: [ask, compare]
  questions:
    description: Set by the action plugin, which calls the node to learn its checks, and then to ask. Leave it unset.
    type: dict
"""

EXAMPLES = r"""
- name: Verify the server with two further checks
  fleetops.vllm.health:
    checks:
      - default
      - tool_call
      - name: context_length
        request:
          path: /v1/models
        expect:
          - body.data[0].max_model_len >= `32768`
"""

RETURN = r"""
release:
  description: The release that was verified.
  returned: success
  type: str
passed:
  description: The names of the checks that passed.
  returned: success
  type: list
  elements: str
speed:
  description:
    - C(tokens_per_second) and C(first_token_seconds), or C(request_seconds) for a server that does not generate.
    - Null for a server that was started by hand.
  returned: success
  type: dict
agreement:
  description:
    - What C(works) for clients, what was C(not_shown), and whose answers it C(matches).
    - The C(sizes) of the differences by probe, the C(limit), C(notes) on what was accepted or left out, and C(seconds).
  returned: success
  type: dict
problems:
  description: Every failed expectation and finding.
  returned: when a ready server fails
  type: list
  elements: str
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils._base.errors import FleetError
from ..module_utils._base.module import PATIENCE, SECRETS, STATE_DIR, conclude
from ..module_utils._engine.traits import API_KEY
from ..module_utils._slot import secrets
from ..module_utils._slot.slot import Slot
from ..module_utils._store import codec
from ..module_utils._store.store import Store
from ..module_utils._verify.examination import Examination, Questions


def examine(options: dict[str, Any]) -> dict[str, Any]:
    wanted = {"expect_change": options["expect_change"], "limit": options["agreement_limit"]}
    probing = {"agreement": wanted if options["agreement"] else None, "is_serial": options["agreement"] == "serial"}
    questions = codec.decode(Questions, options["questions"] or {**options, "checks": None, **probing})
    todays, slot = secrets.unseal(options["secrets"]), Slot(Store(options["state_dir"]))
    if slot.service.stop:
        raise FleetError(
            f"{slot.service.stop.who} has stopped the server. The start playbook brings it back.", stopped=True
        )
    examination = Examination(slot, questions, todays, todays.get(API_KEY))
    found = {"findings": codec.encode(examination.run()), "warnings": examination.warnings}
    return {"changed": False, **found, "questions": None if options["questions"] else codec.encode(questions)}


def main() -> None:
    spec = {
        **STATE_DIR,
        **SECRETS,
        **PATIENCE,
        "checks": {"type": "list", "elements": "raw"},
        "release": {"type": "str"},
        "pid": {"type": "int"},
        "min_tokens_per_second": {"type": "float", "no_log": False},
        "max_slowdown": {"type": "float"},
        "agreement": {"type": "raw", "default": True},
        "agreement_limit": {"type": "float"},
        "expect_change": {"type": "bool", "default": False},
        "reference": {"type": "str"},
        "step": {"type": "str", "choices": ["ask", "compare"]},
        "questions": {"type": "dict"},
    }
    module = AnsibleModule(spec, supports_check_mode=True)
    conclude(module, lambda: examine(module.params))


if __name__ == "__main__":
    main()
