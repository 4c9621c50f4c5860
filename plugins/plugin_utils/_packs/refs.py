"""Which commit a run takes of each git payload: the entry's ref, another ref, or the one that an earlier run saw."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

from ...module_utils._base.errors import FleetError
from ...module_utils._files.spec import Pack
from .._inputs.fields import describe
from .payloads import hidden

Payload = dict[str, str]  # `git` without credentials, `ref`, and once it is known `commit`


def _git_payloads(entries: object, ref: str | None) -> dict[int, Payload]:
    """The git payloads, by their entry's index. The loader reports the entries that are malformed."""
    found = {}
    for index, entry in enumerate(entries if isinstance(entries, (list, tuple)) else []):
        payload = entry.get("payload") if isinstance(entry, Mapping) else None
        if isinstance(payload, Mapping) and isinstance(payload.get("git"), str):
            own = ref or payload.get("ref")
            if own and isinstance(own, str):
                found[index] = {"git": hidden(payload["git"]), "ref": str(own)}
    return found


def _is_record(record: object) -> bool:
    return (
        isinstance(record, Mapping)
        and record.keys() == {"git", "ref", "commit"}
        and bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", str(record["commit"])))
    )


def _commit(payload: Payload, records: Sequence[Payload]) -> str:
    for record in records:
        if (record["git"], record["ref"]) == (payload["git"], payload["ref"]):
            return str(record["commit"])
    listed = ", ".join(f"{record['ref']} of {record['git']}" for record in records) or "none"
    raise FleetError(
        f"The payload {payload['ref']} of {payload['git']} was not checked: vllm_payload_commits lists {listed}. "
        "Run the check again."
    )


def choose(entries: Any, ref: object, commits: object) -> tuple[Any, dict[int, Payload]]:
    """The entries to load, and their git payloads for `seen`. With `commits`, no payload may follow its ref."""
    if ref is not None and not isinstance(ref, str):
        raise FleetError(f"vllm_payload_ref must be a text, found {describe(ref)}. Quote it.")
    if commits is not None and not (isinstance(commits, list) and all(map(_is_record, commits))):
        raise FleetError("vllm_payload_commits must be a run's `payloads`: a list of git, ref and a full commit.")
    payloads = _git_payloads(entries, ref)
    repositories = sorted({payload["git"] for payload in payloads.values()})
    if ref and len(repositories) != 1:
        raise FleetError(
            f"vllm_payload_ref is {ref!r}, so the git payloads in vllm_packs must come from one repository. "
            f"Found {', '.join(repositories) or 'none'}. Leave it empty, and set each payload's ref."
        )
    chosen = list(entries) if payloads else entries
    for index, payload in payloads.items():
        exact = payload["ref"] if commits is None else _commit(payload, commits)
        chosen[index] = {**entries[index], "payload": {**entries[index]["payload"], "ref": exact}}
    return chosen, payloads


def seen(payloads: Mapping[int, Payload], packs: Sequence[Pack]) -> list[Payload]:
    """What a later run takes as `commits`. A fetched checkout is its commit, even where git calls it dirty."""
    found = []
    for index, payload in payloads.items():
        commit = packs[index]["commit"]
        if commit is None:
            raise FleetError(f"Git cannot name the commit of {payload['ref']} of {payload['git']}. See the warning.")
        found.append({**payload, "commit": commit.removesuffix("-dirty")})
    return found
