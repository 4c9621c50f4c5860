"""Trusted answers that are kept in a file, and whether they are for the model that a release has."""

from __future__ import annotations

import json
import os
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Optional

from .._base import digests, durable
from .._base.errors import FleetError
from .._engine import tasks
from .._engine.tasks import Task
from .._store import codec
from . import baseline, numerics
from .asking import Asker
from .baseline import Baseline
from .numerics import Numerics

FORMAT = 1
_BEGINNING = b'{"format":1,"source":'
TENSORS, TENSOR_BYTES = 128, 4096
MOST_HEADER_BYTES = 100 << 20  # the format's own limit
UNKNOWN_WORDS = 0.01  # of those in the answers


@dataclass(frozen=True)
class Fingerprint:
    """Of a model, however its files are named and split. None is unknown, as of a server at an address."""

    architecture: Optional[str] = None
    quantisation: Optional[str] = None
    vocabulary: Optional[str] = None
    tensors: Dict[str, str] = field(default_factory=dict)  # digests of the beginnings of a few, by type and name
    words: List[str] = field(default_factory=list)  # tokens of the answers, which stand in for the vocabulary


@dataclass(frozen=True)
class Reference:
    format: int
    source: str
    model: Fingerprint
    answers: Baseline

    @property
    def expected(self) -> Fingerprint:
        tops = (top for sample in self.answers.fixed.values() for top in sample.tops)
        words = {token.strip() for top in tops for token in top if token.isascii() and token.strip().isalpha()}
        return self.model if self.model.vocabulary else replace(self.model, words=sorted(words))


def refuse_other_file(path: str) -> None:
    """A mistyped name must not cost the user a file."""
    if os.path.lexists(path) and not (os.path.isfile(path) and _beginning_of(path) in (b"", _BEGINNING)):
        raise FleetError(f"{path} is there, and holds no recorded answers. Name another file.")


def _beginning_of(path: str) -> bytes:
    with open(path, "rb") as stream:
        return b"".join(stream.read(64).split())[: len(_BEGINNING)]


def write(path: str, reference: Reference, check_mode: bool = False) -> bool:
    """Returns whether the file changes. It has a line for each prompt, so that git shows which."""
    written = json.dumps(codec.encode(reference), ensure_ascii=False, separators=(",", ":"))
    content, file = (written.replace(':{"prompt":', ':\n{"prompt":') + "\n").encode(), Path(os.path.realpath(path))
    try:
        refuse_other_file(path)
        is_new = not (file.exists() and file.read_bytes() == content)
        if is_new and not check_mode:
            file.parent.mkdir(parents=True, exist_ok=True)
            durable.write(str(file), content)
    except OSError as error:
        raise FleetError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
    return is_new


def of(source: str, model: Fingerprint, answers: Baseline) -> Reference:
    if not (answers.fixed or answers.vectors):
        raise FleetError(f"{source} gives no log-probabilities, vectors or scores, so there is nothing to record.")
    return Reference(FORMAT, source, model, replace(answers, offers={}, features={}, load={}, adapters={}))


def ask(asker: Asker, known: Numerics) -> Baseline:
    """A server that is no node."""
    answers = Baseline(known, task=tasks.detect(asker.client, asker.timeout), offers=asker.offers)
    baseline.take(asker, answers)
    for refusal in asker.refusals.values() if answers.task is Task.GENERATE and not answers.fixed else ():
        raise FleetError(f"There is nothing to record, since {refusal}.")
    return answers


def fingerprint(folder: str | None, flags: Mapping[str, Any]) -> Fingerprint:
    stored, vocabulary = numerics.read_checkpoint(folder, flags), numerics.vocabulary(folder, flags)
    tensors = (
        dict(each for file in sorted(Path(folder).glob("*.safetensors")) for each in _tensors(file)) if folder else {}
    )
    chosen = sorted(tensors, key=digests.of_value)[:TENSORS]
    return Fingerprint(
        stored.architecture,
        stored.quantisation,
        digests.of_value(vocabulary)[:16] if vocabulary else None,
        {name: _digest(*tensors[name]) for name in chosen},
    )


def _tensors(file: Path) -> Iterator[tuple[str, tuple[Path, int, int]]]:
    """Matrices, each with its place. A file that is not in the format is the preflight's to name."""
    try:
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(min(length, MOST_HEADER_BYTES)))
    except (OSError, ValueError, struct.error):
        return
    for name, entry in header.items():
        if name != "__metadata__" and len(entry["shape"]) > 1:
            begin, end = entry["data_offsets"]
            yield f"{entry['dtype']} {name}", (file, 8 + length + begin, min(end - begin, TENSOR_BYTES))


def _digest(file: Path, offset: int, size: int) -> str:
    with file.open("rb") as stream:
        stream.seek(offset)
        return digests.of_value(stream.read(size).hex())[:16]


def mismatches(expected: Fingerprint, folder: str | None, flags: Mapping[str, Any]) -> Iterator[str]:
    """As far as both are known. A quantised model is held to a reference of its original."""
    found = fingerprint(folder, flags)
    others = [name for name, each in expected.tensors.items() if found.tensors.get(name, each) != each]
    if expected.architecture and found.architecture not in (None, expected.architecture):
        yield f"It is for a model of the kind '{expected.architecture}', and the release's is '{found.architecture}'."
    elif others and found.quantisation == expected.quantisation:
        yield f"It is for other weights: {others[0].partition(' ')[2]} differs."
    if expected.vocabulary and found.vocabulary not in (None, expected.vocabulary):
        yield "It is for a tokenizer with another vocabulary."
    if expected.words and found.vocabulary:
        known = {token.lstrip("\u0120\u010a\u0109\u2581 ") for token in numerics.vocabulary(folder, flags)}
        unknown = [word for word in expected.words if word not in known]
        if len(unknown) > UNKNOWN_WORDS * len(expected.words):
            yield f"It is for another tokenizer, with {len(unknown)} tokens that this one lacks, as {unknown[0]!r}."
