"""Which optional kernels were built, and do not load on this node.

Loading depends on the rest of the release, so each rehearsal tries again. Until then, the latest trial stands.
"""

from __future__ import annotations

import os
from typing import Dict, List, Optional

from ..._base import digests, durable
from ..._base.errors import Damaged
from ..._store import codec
from .cache import Cache
from .spec import Planned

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
