#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: upgrade_check
short_description: Say of each step of each pack whether it applies to another vLLM
version_added: 0.2.0
description:
  - Runs on the controller alone. It unpacks the other vLLM in a temporary folder, and tries the steps on it.
  - The packs' Python scripts run there too. Shell steps and kernels are not checked.
  - A conflict does not fail the task. It sets RV(failure), by which the playbook fails after its report.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
options:
  packs:
    description: The packs, in order, as for M(fleetops.vllm.patch).
    type: list
    elements: raw
    required: true
  to:
    description:
      - A version of vLLM, which pip downloads, or the path of a wheel, a lock or a site-packages folder.
      - A list can add other packages, as C(NAME==VERSION) or as paths.
      - "C({image: NAME}) is read with the controller's Docker or Podman."
    type: raw
    required: true
  payload_ref:
    description: A branch, tag or commit in place of the C(ref) of the git payloads.
    type: str
  write_pins:
    description: Add the new pins of the steps that apply to each pack's C(pins.sha256). Shipped packs are left alone.
    type: bool
    default: false
extends_documentation_fragment:
  - fleetops.vllm.options.internal
attributes:
  check_mode:
    description: Can run in check mode.
    support: full
    details: Writes no pin.
  diff_mode:
    description: Shows what it changes in diff mode.
    support: none
"""

EXAMPLES = r"""
- name: Try our fixes on the next vLLM
  fleetops.vllm.upgrade_check:
    packs: [/srv/packs/hotfix]
    to: "0.36.0"
"""

RETURN = r"""
version:
  description: The version of the vLLM that was tried.
  returned: success
  type: str
failure:
  description: A summary if a step conflicts, and otherwise null.
  returned: success
  type: str
findings:
  description:
    - Each has C(pack), C(step) and C(verdict), and where there are any, C(details) and the new C(pins).
    - The verdicts are V(applies), V(new pins), V(upstream), V(conflicts), V(skipped) and V(not checked).
  returned: success
  type: list
  elements: dict
written:
  description: The files on the controller that gained a pin.
  returned: success
  type: list
  elements: str
"""
