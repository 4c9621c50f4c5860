"""The node's part in checks: whose count, what the controller needs to choose them, and running a user's command."""

from __future__ import annotations

import base64
import os
import tempfile
import time
from dataclasses import dataclass
from typing import Any, Dict, List, Mapping, Sequence, TypedDict

from .._base import children, paths
from .._base.errors import given
from .._engine.client import Client
from .._records.release import Release
from .._records.service import Intent
from .._slot import staged
from .._slot.slot import Slot
from .._store import releases
from .._store.store import Store
from .._supervisor import registry

OUTPUT = 1 << 20  # characters, from its end


class Conditions(TypedDict):
    """What a check's `when` sees."""

    args: Dict[str, Any]
    env: Dict[str, str]
    platform: str
    has_key: bool
    is_legacy: bool


@dataclass(frozen=True)
class Brief:
    """What the controller needs to choose a release's checks."""

    checks: List[Dict[str, Any]]
    pack_checks: List[Dict[str, Any]]
    server: Conditions


def brief(release: Release, has_key: bool) -> Brief:
    server = given(release.server)
    is_legacy = not registry.BY_NAME[server.manager].runs_launcher
    known = Conditions(
        args=server.args, env=release.env, platform=release.platform, has_key=has_key, is_legacy=is_legacy
    )
    return Brief(release.checks, release.pack_checks, known)


def judged(slot: Slot, release_id: str) -> Release:
    """The record whose checks count now. One that is yet to be verified comes before the one that was."""
    attempt = slot.service.attempt
    if attempt and attempt.release == release_id:
        return slot.release(release_id, {release_id: attempt.record})
    entry = staged.peek(slot, release_id, Intent.DEPLOY)
    return entry.release if entry and entry.only_checks else slot.release(release_id)


def conclude(store: Store, release_id: str, has_passed: bool) -> dict[str, Any]:
    """After new checks for the release in service, which restart nothing."""
    with Slot.locked(store) as slot:
        entry = staged.peek(slot, release_id, Intent.DEPLOY)
        if entry and entry.only_checks:
            if has_passed:
                slot.describe_anew(release_id, releases.save(store, entry.release))
            staged.drop(slot, release_id)
    return {"changed": has_passed}


def is_on_trial(slot: Slot, release: Release) -> bool:
    """Whether it is a new release. Any other is in service, or was good before and only starts again."""
    attempt = slot.service.attempt
    return release.id != slot.service.last_good and (attempt is None or attempt.intent is Intent.DEPLOY)


def run_command(
    command: str | Sequence[str], client: Client, timeout: float, files: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The address and the key reach it in its environment, so neither meets a shell's quoting, or shows in `ps`."""
    given = {
        "FLEETOPS_VLLM_URL": client.url,
        "FLEETOPS_VLLM_MODEL": client.model or "",
        "FLEETOPS_VLLM_API_KEY": client.key or "",
        "OPENAI_BASE_URL": client.url + "/v1",
        "OPENAI_API_KEY": client.key or "none",  # OpenAI's client refuses an empty one
    }
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    began = time.monotonic()
    argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    with tempfile.TemporaryDirectory(prefix="fleetops-vllm-") as folder:
        for name, (content, is_executable) in (files or {}).items():
            file = os.path.join(folder, paths.relative(name))
            os.makedirs(os.path.dirname(file), exist_ok=True)
            with open(file, "wb") as stream:
                stream.write(base64.b64decode(content))
            os.chmod(file, 0o700 if is_executable else 0o600)
        finished = children.run(argv, timeout, {**inherited, **given}, folder if files else "/")
    return {"rc": finished.status, "output": finished.output[-OUTPUT:], "seconds": time.monotonic() - began}
