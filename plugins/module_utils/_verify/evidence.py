"""Proof, from the node's side, that the processes which answer are the release's."""

from __future__ import annotations

import os
from typing import Any, Iterable, Iterator

from .._base import durable, ports
from .._base.processes import Process
from .._records.release import Release, Server
from .._store.store import Store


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
