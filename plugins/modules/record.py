#!/usr/bin/python
# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

DOCUMENTATION = r"""
module: record
short_description: Write a trusted server's answers to the file vllm_reference
version_added: 0.3.0
description:
  - Runs on the controller. It asks the host's server, or the address in C(vllm_record_from), one request at a time.
author:
  - The fleetops.vllm maintainers (!UNKNOWN)
extends_documentation_fragment:
  - fleetops.vllm.options.internal
  - fleetops.vllm.options.read_only
"""

EXAMPLES = r"""
- name: Record the answers
  fleetops.vllm.record:
"""
