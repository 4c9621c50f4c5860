"""Fetches a release's files from a node's store: in bounded pieces, and each once for all hosts."""

from __future__ import annotations

import base64
import io
import zlib
from dataclasses import replace
from typing import Callable, Iterator, Sequence

from ...module_utils._base import digests, durable
from ...module_utils._base.errors import FleetError
from ...module_utils._engine.traits import API_KEY
from ...module_utils._launcher.launcher_files import witness_files
from ...module_utils._operations.export import Export, File
from .._base.board import Board

CALL_BYTES = 16 << 20

Piece = tuple[str, int, int]  # a blob's hash, an offset and a length


def fetch(files: Sequence[File], board: Board, ask: Callable[[list[Piece]], str]) -> None:
    """Leaves each file in the board's folder, named by its hash."""
    into = board.folder
    with board.turn("files"):
        lacking = {file.sha: file for file in files if not (into / file.sha).exists()}
        for sha in lacking:
            (into / f"{sha}.part").write_bytes(b"")
        for pieces in _calls(list(lacking.values())):
            content = io.BytesIO(zlib.decompress(base64.b64decode(ask(pieces))))
            for sha, __, length in pieces:
                with (into / f"{sha}.part").open("ab") as part:
                    part.write(content.read(length))
        for sha, file in lacking.items():
            if digests.of_file(str(into / f"{sha}.part")) != sha:
                raise FleetError(
                    f"The node's store has a damaged copy of {file.path}. Delete blobs/{sha} in its state folder, "
                    "and deploy again. Or export from another node."
                )
            (into / f"{sha}.part").rename(into / sha)


def with_guard(export: Export, board: Board) -> Export:
    """vLLM alone asks for its key on only some routes, so a server with one takes the launcher's guard along."""
    if API_KEY not in export.secrets:
        return export
    files = list(export.files)
    with board.turn("files"):
        for name, content in witness_files().items():
            files.append(File(f"{export.witness}/{name}", digests.of_bytes(content), 0o644, len(content)))
            durable.write(str(board.folder / files[-1].sha), content)
    search = ":".join(filter(None, (export.witness, export.env.get("PYTHONPATH"))))
    return replace(export, files=files, env={**export.env, "PYTHONPATH": search})


def _calls(files: list[File]) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    room = CALL_BYTES
    for file in files:
        for offset in range(0, file.size, CALL_BYTES):
            length = min(file.size - offset, CALL_BYTES)
            if length > room:
                yield pieces
                pieces, room = [], CALL_BYTES
            pieces.append((file.sha, offset, length))
            room -= length
    if pieces:
        yield pieces
