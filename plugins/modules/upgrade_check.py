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
  - A conflict does not fail the task. The playbook fails after its report.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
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
- name: Try vllm_packs on vllm_upgrade_to
  fleetops.vllm.upgrade_check:
"""
