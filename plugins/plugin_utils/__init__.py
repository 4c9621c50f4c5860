"""The controller's side. What it imports from here on is compiled once, and kept in Ansible's home."""

from __future__ import annotations

import atexit
import os
import sys

from ansible import constants

from ..module_utils._base import compiled

_HOME = constants.ANSIBLE_HOME  # type: ignore[attr-defined]
_FILE = os.path.join(_HOME, f"fleetops-vllm-{compiled.NAME}.{sys.implementation.cache_tag}")
_CACHE = compiled.Cache(_FILE)
sys.meta_path.insert(0, _CACHE)
atexit.register(_CACHE.save)
