"""Until its users have moved to _supply."""

from __future__ import annotations

from typing import Any

from .._supply import stager
from .pack_action import PackAction


class StageAction(PackAction):
    spelled_out = stager.spelled_out

    def stage(self, args: dict[str, Any]) -> dict[str, Any]:
        return stager.stage(self, args, bool(getattr(self._task, "check_mode", False)))
