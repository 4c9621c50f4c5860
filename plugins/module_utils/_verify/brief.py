"""What a node tells the controller about a release, before its server is asked anything."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Dict, List

from .._base.errors import given
from .._records.release import Release
from .._supervisor import registry


@dataclass(frozen=True)
class Brief:
    """What the controller needs to choose a release's checks."""

    checks: List[Dict[str, Any]]
    pack_checks: List[Dict[str, Any]]
    server: Dict[str, Any]  # what a check's `when` sees


def brief(release: Release, has_key: bool) -> Brief:
    server = given(release.server)
    is_legacy = not registry.BY_NAME[server.manager].runs_launcher
    facts = {"args": server.args, "env": release.env, "platform": release.platform}
    return Brief(release.checks, release.pack_checks, {**facts, "has_key": has_key, "is_legacy": is_legacy})
