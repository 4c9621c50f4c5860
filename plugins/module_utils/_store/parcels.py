"""How files travel: in a parcel, a tar archive whose members are named by their content's hash.

A whole file is SHA, and a piece of one is SHA.OFFSET.TOTAL. So many small files take one call, and a large one resumes.
"""

from __future__ import annotations

import base64
import io
import json
import os
import shutil
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Callable, Dict, Iterable, List, Mapping, NamedTuple, Union, cast

from .._base import digests, durable
from .._base.errors import FleetError

Source = Union[str, "os.PathLike[str]", bytes]  # a file, or its content


@dataclass(frozen=True)
class Piece:
    sha: str
    offset: int
    size: int
    total: int  # the file's size

    @property
    def name(self) -> str:
        return self.sha if self.size == self.total else f"{self.sha}.{self.offset}.{self.total}"


@dataclass(frozen=True)
class Receipt:
    """For the files of one parcel."""

    lacking: Dict[str, int] = field(default_factory=dict)  # by hash, how many bytes have arrived
    corrupt: List[str] = field(default_factory=list)  # these were dropped, and are lacking too


def size_of(source: Source) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def pack(target: IO[bytes], sources: Mapping[str, Source], pieces: Iterable[Piece] | None = None) -> None:
    """`sources` are by hash. Without `pieces` they go whole, and compressed."""
    options = {"mode": "w:gz", "compresslevel": 1} if pieces is None else {"mode": "w"}
    if pieces is None:
        pieces = (Piece(sha, 0, size, size) for sha, source in sources.items() for size in [size_of(source)])
    with tarfile.open(fileobj=target, copybufsize=digests.CHUNK, **options) as parcel:  # type: ignore[call-overload]
        for piece in pieces:
            source, member = sources[piece.sha], tarfile.TarInfo(piece.name)
            member.size = piece.size
            with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as stream:
                stream.seek(piece.offset)
                parcel.addfile(member, _Padded(stream))
    target.flush()


def for_others(index: object, sources: Mapping[str, Source]) -> str:
    """What a node has made for the fleet, in Base64 for its answer. The first member says what the others are."""
    text, parcel = json.dumps(index).encode(), io.BytesIO()
    pack(parcel, {digests.of_bytes(text): text, **sources})
    return base64.b64encode(parcel.getvalue()).decode()


def read(parcel: str, take: Callable[[Piece, IO[bytes]], None]) -> None:
    try:
        with tarfile.open(parcel) as members:
            for member in members:
                if not member.isfile():
                    raise tarfile.TarError(f"{member.name} is no file")
                sha, *place = os.path.basename(member.name).split(".")
                offset, total = map(int, place or (0, member.size))
                take(Piece(sha, offset, member.size, total), cast(IO[bytes], members.extractfile(member)))
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise damaged(error) from error


def damaged(how: object) -> FleetError:
    return FleetError(f"Files were damaged in transfer, or have changed ({how}). Nothing was stopped. Run again.")


class _Padded(NamedTuple):
    """What a file that has shrunk lacks is zeros, and its hash then shows it."""

    stream: IO[bytes]

    def read(self, size: int) -> bytes:
        return self.stream.read(size).ljust(size, b"\0")


class Inbox(NamedTuple):
    """Where files wait until they are whole. Its owner excludes other writers, and moves the whole ones away."""

    folder: str
    suffix: str = ""

    def path(self, sha: str) -> str:
        return os.path.join(self.folder, sha + self.suffix)

    def arrived(self, sha: str, size: int) -> int:
        found = os.path.getsize(self.path(sha)) if os.path.isfile(self.path(sha)) else 0
        return found if found <= size else 0

    def unpack(self, parcel: str) -> dict[str, int]:
        """Returns the full size of each file that it had something of."""
        sizes = {}

        def append(piece: Piece, content: IO[bytes]) -> None:
            sizes[piece.sha] = piece.total
            with open(self.path(piece.sha), "ab") as target:
                target.truncate(piece.offset)
                shutil.copyfileobj(content, target, digests.CHUNK)

        durable.make_folder(self.folder)
        read(parcel, append)
        return sizes

    def verify(self, sizes: Mapping[str, int]) -> tuple[list[str], Receipt]:
        """Returns those that are whole, sound and on the disk, and what became of the others."""
        complete = [
            sha for sha in sizes if os.path.isfile(self.path(sha)) and os.path.getsize(self.path(sha)) >= sizes[sha]
        ]
        with ThreadPoolExecutor(16) as pool:  # the disk then flushes many small files at once
            is_sound = dict(zip(complete, pool.map(self._keep_if_sound, complete)))
        lacking = {sha: self.arrived(sha, size) for sha, size in sizes.items() if not is_sound.get(sha)}
        return [sha for sha in complete if is_sound[sha]], Receipt(lacking, [sha for sha in complete if sha in lacking])

    def _keep_if_sound(self, sha: str) -> bool:
        is_sound = digests.of_file(self.path(sha)) == sha
        (durable.sync if is_sound else os.remove)(self.path(sha))
        return is_sound
