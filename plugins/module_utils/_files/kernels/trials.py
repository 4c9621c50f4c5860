"""Proof that a built kernel loads and computes on this node, and a note of the optional ones that do not load.

Loading depends on the rest of the release, so each rehearsal tries again. Until then, the latest trial stands.
"""

from __future__ import annotations

import os
from typing import Dict, List, Mapping, Optional

from ..._base import children, digests, durable
from ..._base.errors import Damaged, FleetError, refuse
from ..._runtime.runtime import Runtime
from ..._store import codec
from . import loading_helper
from .cache import Cache
from .spec import Planned, Result, module_name

_KEPT = 100  # releases


class Trials:
    """One built kernel's. They lie in its cache entry, go with it, and are passed to no other node."""

    def __init__(self, cache: Cache, planned: Planned) -> None:
        # `load`, `exports` and `preload` are no part of the cache key.
        self.file = os.path.join(cache.entry(planned["key"]), f"trials-{digests.of_value(planned['kernel'])[:12]}.json")

    def _read(self) -> dict[str, str | None]:
        """By release, the latest last."""
        try:
            rows = codec.decode(List[Dict[str, Optional[str]]], durable.read_json(self.file) or [])
        except (Damaged, codec.Malformed):  # it is tried again
            return {}
        return {release: failure for row in rows for release, failure in row.items()}

    def failure(self, release: str) -> str | None:
        known = self._read()
        return known.get(release, next(reversed(known.values()), None))

    def note(self, release: str, failure: str | None) -> None:
        others = [{each: known} for each, known in self._read().items() if each != release]
        durable.write_json(self.file, [*others, {release: failure}][-_KEPT:])


def try_loading(
    planned: Planned,
    result: Result,
    runtime: Runtime,
    env: Mapping[str, str],
    account: children.Account | None,
    timeout: float,
    self_test: bool,
) -> None:
    """Load each binary in a child, then run the self-test in another. `env` must show the staged files."""
    if result["error"]:
        return
    name, kernel, python = planned["name"], planned["kernel"], runtime.python
    files = []
    for file in result["files"]:
        output = None if file["loads_as"] is None else kernel["outputs"][file["loads_as"]]
        if output and output["load"] != "none":
            files.append({**output, "path": file["path"], "module": module_name(file["path"])})
    if files:
        request = {"preload": kernel["preload"], "files": files}
        finished, answer = runtime.run_helper(loading_helper, request, env, timeout, account)
        if not finished.ok:
            doing = answer["doing"] if answer else "starting"
            raise FleetError(f"Kernel {name} does not load. While {doing}, {python} {finished.explain()}")
        if not answer or answer["problems"] is None:
            raise FleetError(f"Kernel {name} ended the process that loaded it, which {finished.explain()}")
        refuse(f"Kernel {name} was built, but cannot be used.", answer["problems"])
    if self_test and kernel["self_test"]:
        finished = runtime.run([python, "-B", "-m", kernel["self_test"]], timeout, env, "/", account)
        if not finished.ok:
            raise FleetError(f"Kernel {name} failed its self-test. {kernel['self_test']} {finished.explain()}")
