"""Until its users have moved to _supply."""

from __future__ import annotations

from .._supply import kernels
from .pack_action import PackAction


class BuildAction(PackAction):
    build = kernels.build
