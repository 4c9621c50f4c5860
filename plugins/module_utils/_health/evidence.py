"""Proof, from the node's side, that the processes which answer are the release's."""

from __future__ import annotations

import os
from typing import Any, Iterable, Iterator

from .._base import durable, ports
from .._base.blanking import Blanker
from .._base.processes import Process
from .._engine import traits
from .._release.record import Release, Server
from .._store.store import Store

LONGEST_LINE = 4 << 20


def witnessed(store: Store, members: Iterable[Process]) -> list[dict[str, Any]]:
    """Each live process of the service that has imported vLLM, with the records that packs have had it write."""
    names, found = os.listdir(store.path("run")), []
    for process in members:
        note = durable.read_json(store.path("run", f"{process.pid}.json"))
        if note:
            own = (name.split(".") for name in names if name.startswith(f"{process.pid}.") and name.endswith(".json"))
            records = {
                parts[1]: durable.read_json(store.path("run", ".".join(parts))) for parts in own if len(parts) == 3
            }
            found.append({"pid": process.pid, **note, "records": records})
    return found


def identity_problems(release: Release, main: Process, seen: list[dict[str, Any]]) -> Iterator[str]:
    if main.pid not in (process["pid"] for process in seen):
        yield f"The server (pid {main.pid}) left no note of importing vLLM, so nothing shows which one it runs."
    for process in seen:
        if (process["release"], process["root"]) != (release.id, release.root):
            yield (
                f"Process {process['pid']} runs release {process['release']} from {process['root']}, and should run "
                f"{release.id} from {release.root}. Find what puts that folder first on its sys.path."
            )


def address_problems(server: Server) -> Iterator[str]:
    wanted = ports.resolve(server.host)
    for listener in ports.listeners(server.host, server.port):
        if listener.address != wanted and not (listener.address.is_unspecified and wanted.is_unspecified):
            yield (
                f"The server listens on {listener.address}, and vllm_host is {server.host}. "
                "vLLM 0.6.3 ignores --host: add honor_host to vllm_packs."
            )


def log_problems(pieces: Iterable[bytes], forbidden: list[str], blank: Blanker) -> Iterator[str]:
    """Searches whole blocks, and decodes only the lines that match."""
    left = {text: text.encode() for text in forbidden}
    for block in _blocks(pieces):
        for text, wanted in list(left.items()):
            line = next((line for line in _lines_with(wanted, block) if not traits.quotes_a_client(line)), None)
            if line is not None:
                del left[text]
                yield f"The log has the forbidden text {text!r}: {blank(line).strip()[:300]}"


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each ends with a line."""
    rest = b""
    for piece in pieces:
        block, __, rest = (rest + piece).rpartition(b"\n")
        if len(rest) > LONGEST_LINE:
            block, rest = block + b"\n" + rest, b""
        yield block
    yield rest


def _lines_with(wanted: bytes, block: bytes) -> Iterator[str]:
    found = block.find(wanted)
    while found >= 0:
        end = block.find(b"\n", found)
        end = len(block) if end < 0 else end
        yield block[block.rfind(b"\n", 0, found) + 1 : end].decode(errors="replace")
        found = block.find(wanted, end + 1)
