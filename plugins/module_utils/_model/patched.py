"""Serving a view of the model's folder, in which packs have changed files."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from typing import Iterator, Mapping

from .._base import digests, paths
from .._records.release import Release, Server
from .._store import entries
from .._store.records import RootRecord, view_of
from . import folder

SERVED_NAME = "served-model-name"


def serving(server: Server, roots: Mapping[str, RootRecord]) -> Server:
    """`server`, reading the view wherever it named the folder. Clients still call the model what they did."""
    for path, view, __ in _viewed(roots):
        spellings = (os.path.normpath(str(server.model)), path)
        argv, flag = server.argv[:1], ""
        for word in server.argv[1:]:
            flag = word if word.startswith("--") else flag
            argv.append(word if flag == f"--{SERVED_NAME}" else _moved(word, spellings, view))
        if not server.args.get(SERVED_NAME):
            argv += [f"--{SERVED_NAME}", str(server.model)]
        return replace(server, argv=argv)
    return server


def problems(release: Release) -> Iterator[str]:
    """What the packs have broken."""
    args = release.server.args if release.server else {}
    for path, view, record in _viewed(release.roots):
        if not folder.problems(path, args, release.root):
            yield from (f"with the packs' changes, in the model {gap}" for gap in folder.gaps(view, args, release.root))
        for name in (name for name, file in record["files"].items() if file["current"] and name.endswith(".json")):
            with open(os.path.join(view, name), encoding="utf-8") as stream:
                try:
                    json.load(stream)
                except ValueError as error:
                    yield f"{paths.MODEL}{name} is no valid JSON after the packs' steps: {error}"


def has_other_originals(release: Release) -> bool:
    """Whether a file that the packs change is no longer the one that they were applied to."""
    for path, __, record in _viewed(release.roots):
        for name, file in record["files"].items():
            live = os.path.join(path, name)
            if (digests.of_file(live) if os.path.isfile(live) else None) != entries.sha(file["original"]):
                return True
    return False


def _viewed(roots: Mapping[str, RootRecord]) -> list[tuple[str, str, RootRecord]]:
    """The model's folder, its view and its record, if the release changes it."""
    return [(path, str(view_of(record)), record) for path, record in roots.items() if record["top"] == paths.MODEL]


def _moved(word: str, spellings: tuple[str, str], view: str) -> str:
    path = os.path.normpath(word)
    return next((view + path[len(model) :] for model in spellings if paths.is_within(path, model)), word)
