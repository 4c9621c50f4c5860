"""Answers from outside a node that its server must match: the file vllm_reference, and other nodes of the same run."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Collection, Iterator, Sequence

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError
from ...module_utils._store import codec
from ...module_utils._verify import agreement, reference
from ...module_utils._verify.agreement import LONG, Agreement, Difference
from ...module_utils._verify.baseline import CHAT, FIXED, VECTORS, Answers, Baseline
from ...module_utils._verify.reference import Reference
from .._base.board import run_folder
from .._inputs import text

FILE = "vllm_reference"
MOST_BYTES = 8 << 20
MOST_PEERS = 5
AGAIN = "Write it again with the record playbook, from a server that you trust."


def chosen(path: str | None, compares: bool, find: Callable[[str], str]) -> Reference | None:
    if path and not compares:
        raise FleetError(f"{FILE} is set, and vllm_agreement is false, so nothing would be compared. Take one out.")
    if not path:
        return None
    try:
        file = find(path)
        content = text.read(Path(file), MOST_BYTES)
    except FleetError as error:
        raise FleetError(f"{FILE}: {error} The record playbook writes such a file.") from error
    return _parsed(content, file)


def _parsed(content: str, path: str) -> Reference:
    try:
        stored = json.loads(content)
        if isinstance(stored, dict) and stored.get("format", reference.FORMAT) != reference.FORMAT:
            raise FleetError(f"{path} has the format {stored['format']!r}, which needs a newer fleetops.vllm.")
        found = codec.decode(Reference, stored)
    except (ValueError, RecursionError) as error:
        raise FleetError(f"{FILE} names {path}, which is no file of recorded answers: {error}. {AGAIN}") from error
    if not found.answers.is_whole:
        raise FleetError(f"{FILE} names {path}, whose answers are missing or damaged. {AGAIN}")
    return found


def _compared(other: Baseline, own: Baseline, limit: float | None) -> list[Difference]:
    """By the coarser one's limit."""
    limit = limit or max(other.numerics.limit(other.noise), own.numerics.limit(0))
    return list(agreement.differences(other, own, limit))


def against_file(trusted: Reference, own: Baseline, found: Agreement, limit: float | None) -> Iterator[str]:
    differences = _compared(trusted.answers, own, limit)
    found.sizes.update((f"{each.probe}, against {FILE}", each.size) for each in differences)
    wrong = [each for each in differences if each.is_too_large]
    if not any(each.probe in (FIXED, VECTORS) for each in differences):
        yield f"The server gives none of the numbers that {FILE} holds, so it cannot be compared. {AGAIN}"
    elif wrong:
        of_chat = ", from a node or with --no-chat" * (wrong[0].probe == CHAT)
        yield (
            f"The probe '{wrong[0].probe}' failed: the answers differ from those in {FILE} by {wrong[0]}.\n"
            f"{wrong[0].where((f'{trusted.source}, in the file,', 'this one'))}\n"
            f"If they are meant to change, record the file again{of_chat}."
        )
    else:
        found.matches.append(FILE)
        held = {CHAT: trusted.answers.chat, LONG: own.long and trusted.answers.long}  # none is asked in service
        missed = [name for name, each in held.items() if each and name not in (it.probe for it in differences)]
        found.notes += [f"Not compared with {FILE}: {name}" for name in missed]


@dataclass(frozen=True)
class _Peer:
    host: str
    answers: Answers


class Peers:
    """The nodes whose answers this run has seen. Each task runs in a process of its own, so they lie in files."""

    def __init__(self, host: str, others: Collection[str] | None = None, kind: str = "deploy") -> None:
        self.host, self.others, self.folder = host, others, run_folder() / "fleetops-vllm-answers" / kind

    def _files(self, host: str) -> list[Path]:
        return list(self.folder.glob(f"*/{_name(host)}"))

    def forget(self) -> None:
        for file in self._files(self.host):
            file.unlink()

    def add(self, known: Answers) -> None:
        if known.baseline.has_numbers:
            file = self.folder / known.setup / _name(self.host)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.with_suffix(".new").write_text(json.dumps(codec.encode(_Peer(self.host, known))))
            file.with_suffix(".new").replace(file)

    def own(self) -> Answers | None:
        return next((_peer(file).answers for file in self._files(self.host)), None)

    def _like(self, setup: str) -> list[_Peer]:
        files = {file.name: file for file in (self.folder / setup).glob("*") if not file.suffix}
        names = sorted(files) if self.others is None else map(_name, self.others)
        found = [files[name] for name in names if name in files and name != _name(self.host)]
        return sorted(map(_peer, found[:MOST_PEERS]), key=lambda peer: peer.host)

    def against(self, own: Answers, found: Agreement, limit: float | None) -> Iterator[str]:
        """A node is the odd one if it differs from most of the others."""
        peers = self._like(own.setup) if own.baseline.has_numbers else []
        wrong = {
            peer.host: next(
                (each for each in _compared(peer.answers.baseline, own.baseline, limit) if each.is_too_large), None
            )
            for peer in peers
        }
        differing = {host: each for host, each in wrong.items() if each}
        if 2 * len(differing) > len(peers):
            host, first = next(iter(differing.items()))
            culprit = f"Either {self.host} or {host}" if len(peers) == 1 else self.host
            yield (
                f"{self.host} answers otherwise than {_listed(list(differing))}, with the same configuration: on "
                f"{first.probe} by {first}.\n{first.where((host, self.host))}\n"
                f"{culprit} computes wrongly: test its GPUs and their driver. If the nodes are meant to differ, raise "
                "vllm_agreement_limit."
            )
        elif peers:
            found.matches.append(_listed([host for host in wrong if host not in differing]))


def _name(host: str) -> str:
    return digests.of_value(host)[:32]


def _peer(file: Path) -> _Peer:
    return codec.decode(_Peer, json.loads(file.read_bytes()))


def _listed(hosts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(hosts[:-1]), hosts[-1])))
