"""What the node itself shows of a server: whose processes answer, where they listen, and what they log."""

from __future__ import annotations

import os
from typing import Any, Iterable, Iterator

from .._base import durable, ports, processes
from .._base.blanking import Blanker
from .._base.processes import Process
from .._engine import traits
from .._records.release import Release, Server
from .._store.store import Store

LONGEST_LINE = 4 << 20


def witnessed(store: Store, members: Iterable[Process]) -> list[dict[str, Any]]:
    """Each live process of the service that has imported vLLM, with the records that packs have had it write."""
    names, found = os.listdir(store.path("run")), []
    for process in members:
        pid = processes.own_pid(process.pid)
        note = durable.read_json(store.path("run", f"{pid}.json"))
        if note:
            own = (name.split(".") for name in names if name.startswith(f"{pid}.") and name.endswith(".json"))
            records = {
                parts[1]: durable.read_json(store.path("run", ".".join(parts))) for parts in own if len(parts) == 3
            }
            found.append({"pid": process.pid, **note, "records": records})
    return found


def identity_problems(release: Release, main: Process, seen: list[dict[str, Any]]) -> Iterator[str]:
    if main.pid not in (process["pid"] for process in seen):
        yield f"The server (pid {main.pid}) left no note of importing vLLM, so nothing shows which one it runs."
    for process in seen:
        if (process["release"], process["root"]) != (release.id, release.imported):
            yield (
                f"Process {process['pid']} runs release {process['release']} from {process['root']}, and should run "
                f"{release.id} from {release.imported}. Find what puts that folder first on its sys.path."
            )


def address_problems(server: Server) -> Iterator[str]:
    wanted = ports.resolve(server.host)
    for listener in ports.listeners(server.host, server.port):
        if listener.address != wanted and not (listener.address.is_unspecified and wanted.is_unspecified):
            yield (
                f"The server listens on {listener.address}, and vllm_host is {server.host}. "
                "vLLM 0.6.3 ignores --host: add honor_host to vllm_packs."
            )


def log_problems(pieces: Iterable[bytes], release: Release, blank: Blanker) -> Iterator[str]:
    """Searches whole blocks, and decodes only the lines that match."""
    forbidden = [text for text in release.forbid_log if text not in release.allow_log]
    missing = [] if release.server and release.server.is_headless else list(release.require_log)
    for block in _blocks(pieces):
        missing = [text for text in missing if not any(_own_lines(text, block))]
        for text in list(forbidden):
            lines = (line for line in _own_lines(text, block) if not any(each in line for each in release.allow_log))
            line = next(lines, None)
            if line is not None:
                forbidden.remove(text)
                yield (
                    f"The log has the forbidden text {text!r}: {blank(line).strip()[:300]}\n"
                    "If that line is harmless, put a part of it in vllm_allow_log."
                )
    for text in missing:
        yield f"The log lacks the text {text!r}, which vllm_require_log or a pack's require_log demands."


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each ends with a line."""
    rest = b""
    for piece in pieces:
        block, __, rest = (rest + piece).rpartition(b"\n")
        if len(rest) > LONGEST_LINE:
            block, rest = block + b"\n" + rest, b""
        yield block
    yield rest


def _own_lines(text: str, block: bytes) -> Iterator[str]:
    """The lines in which the server itself says `text`."""
    wanted = text.encode()
    found = block.find(wanted)
    while found >= 0:
        end = block.find(b"\n", found)
        end = len(block) if end < 0 else end
        line = block[block.rfind(b"\n", 0, found) + 1 : end].decode(errors="replace")
        if not traits.quotes_a_client(line):
            yield line
        found = block.find(wanted, end + 1)
