"""The files of a model that is brought to the nodes, each with its hash."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Dict, Mapping

from .._base import digests
from .._base.errors import refuse
from .._store import codec
from .._store.releases import ID_LENGTH


@dataclass(frozen=True)
class File:
    sha: str
    size: int


@dataclass(frozen=True)
class Listing:
    files: Dict[str, File]  # by name
    single: str = ""  # the name of a model that is one file

    def __post_init__(self) -> None:
        refuse_outside(self.files)

    @property
    def id(self) -> str:
        return digests.of_value(codec.encode(self))[:ID_LENGTH]

    @property
    def sizes(self) -> dict[str, int]:
        """By hash."""
        return {file.sha: file.size for file in self.files.values()}


def refuse_outside(names: Mapping[str, object]) -> None:
    outside = (name for name in names if {"", ".", ".."} & set(name.split("/")))
    refuse("The model names files outside its folder. Use one that has its own:", outside)
