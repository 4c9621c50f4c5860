"""Until its users have moved to _supply."""

from __future__ import annotations

from .._supply import runtimes
from .pack_action import PackAction


class RuntimeAction(PackAction):
    read_runtime, provide = runtimes.read, runtimes.provide
