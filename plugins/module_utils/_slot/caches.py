"""What a server compiles as it starts. Releases with the same runtime and files share it, and no others do.

Each cache's own key covers flags and the model. A replaced binary or a patched kernel is in none of them.
"""

from __future__ import annotations

import os
from contextlib import suppress

from .._base import digests
from .._base.errors import FleetError
from .._records.identity import Identity
from .._records.release import Release
from .._store import codec, releases
from .._store.store import Store

FOLDER = ("home", "caches")
_VARIABLES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}


def name(release: Release) -> str:
    code = Identity.of(release)
    search = [release.env.get(each) for each in ("PYTHONPATH", "LD_LIBRARY_PATH")]
    python = release.server.argv[:1] if release.server else None
    return digests.of_value(codec.encode([python, search, code.vllm, code.locked, code.files]))[: releases.ID_LENGTH]


def environment(store: Store, release: Release) -> dict[str, str]:
    folder = store.path(*FOLDER, name(release))
    return {variable: os.path.join(folder, each) for variable, each in _VARIABLES.items()}


def in_use(store: Store) -> set[str]:
    names = set()
    for record in releases.records(store):
        with suppress(FleetError):  # the patch module's, or one that is damaged
            names.add(name(releases.load(store, Release, record)))
    return names
