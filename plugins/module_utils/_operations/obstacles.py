"""Whatever would keep a release from serving, or the node from reverting, found while the old server still runs."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from contextlib import suppress
from typing import Iterable, Iterator, Mapping

from .._base import children, ports
from .._base.errors import FleetError, refuse
from .._engine.traits import API_KEY
from .._files import markers
from .._files.changes import Changes, base_changes
from .._model.hashes import Hashes
from .._records.release import Release, Server
from .._runtime import runtime
from .._slot import secrets
from .._slot.slot import Slot
from .._store import releases
from .._supervisor import accounts, neighbours
from .._supervisor.registry import serves, supervisor_of
from . import as_found, models

_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_STRANGER = children.Account(65534, 65534, [])  # has the rights of an account that is yet to be made


def refuse_server(slot: Slot, server: Server | None, secret_env: Mapping[str, str], old: Server | None) -> None:
    """`old` is the server that it replaces."""
    supervisor = supervisor_of(slot.store, server) if server else None
    if not (server and supervisor and supervisor.serves_here and supervisor.runs_launcher):
        return
    secrets.refuse_exposure(server, secret_env)
    supervisor.check()
    ports.can_bind(server.host, server.port)  # refuses an address that the node lacks
    if slot.service.installed is None:
        refuse_other_folder(slot, server.host, server.port)
    previous = supervisor_of(slot.store, old) if old else None
    if not (previous and not previous.runs_launcher and previous.server.port == server.port):
        ports.refuse_strays(server.host, server.port, previous.members() if previous else [])
    for port in (server.rank.port, server.rank.tether_port) if server.rank and not server.is_headless else ():
        if port == server.port:
            raise FleetError(
                f"vllm_port is {port}, and a head takes vllm_replica_port and the next one. Change either."
            )
        if not previous or previous.runs_launcher:
            ours = previous.members() if previous else []
            ports.refuse_strays("0.0.0.0", port, ours, "Stop it, or choose another vllm_replica_port.")


def refuse_other_folder(slot: Slot, host: str, port: int) -> None:
    """For a state folder without a service, which may be mistyped."""
    for store in neighbours.stores(slot.store):
        other = None
        with suppress(FleetError):  # its damage is for its own runs to report
            other = Slot(store).service.installed
        if other and other.port == port and ports.overlap(host, other.host):
            raise FleetError(
                f"{slot.store.folder} has no service, and the server on port {port} belongs to the state folder "
                f"{store.folder}. Correct vllm_state_dir, or give a second server its own vllm_port."
            )


def refuse_opening(slot: Slot, old: Server | None, secret_env: Mapping[str, str], is_allowed: bool) -> None:
    """A variable that is missing, or a lookup that finds nothing, must not take the key from `old`."""
    if old is None or is_allowed or secret_env.get(API_KEY) or not serves(old):
        return
    if supervisor_of(slot.store, old).runs_launcher:
        has_key = bool(secrets.load(slot.store).get(API_KEY))
    else:
        has_key = bool(as_found.asks_for_key(old))
    if has_key:
        raise FleetError(
            "The server has a key, and vllm_api_key is unset or empty in this run, so nothing was stopped. Give the "
            "run that variable, or set vllm_allow_unauthenticated to take the key away."
        )


def refuse_open_original(slot: Slot, release: Release, is_allowed: bool) -> None:
    """Nor must a rollback to the server that the user started, which never gets the inventory's key."""
    is_ours = slot.supervisor is not None and slot.supervisor.runs_launcher
    if release.was_open and is_ours and secrets.load(slot.store).get(API_KEY) and not is_allowed:
        raise FleetError(
            "The server has a key, and the one that ran before the first deploy asks for none, so nothing was stopped. "
            "To go back to it anyway, set vllm_allow_unauthenticated."
        )


def refuse_closed_token(release: Release, secret_env: Mapping[str, str]) -> None:
    """The hub's library opens that file for any model of the hub, and raises if it may not."""
    server, env = release.server, release.env
    file = env.get("HF_TOKEN_PATH") or ("HF_HOME" in env and os.path.join(env["HF_HOME"], "token"))
    if not (server and server.user and server.model and file and os.path.isfile(file) and serves(server)):
        return
    if os.path.isabs(server.model) or "VLLM_USE_MODELSCOPE" in env or any(map(secret_env.get, _HUB_TOKENS)):
        return
    account = accounts.lookup(server) if accounts.exists(server.user) else _STRANGER
    folder, name = os.path.split(file)
    if not children.run(["/bin/sh", "-c", 'test -r "./$0"', name], 60, {}, folder, account).ok:
        raise FleetError(
            f"The account {server.user} cannot read the hub's token {file}, so nothing was stopped. "
            "Set HF_TOKEN in vllm_secret_env, or let that account read the file."
        )


def refuse_release(changes: Changes, release: Release, read_only: bool = False) -> None:
    """For a release that was put together earlier."""
    problems = base_changes(changes.survey, release.roots) or list(_missing(release))
    store = changes.survey.store
    problems += [f"Another store has patched {path}." for path in changes.views if markers.is_foreign(path, store)]
    problems += [f"{part} has changed or is gone." for part in models.changed_parts(release, Hashes(store, read_only))]
    refuse(f"Release {release.id} cannot be served any more, so nothing was stopped. Deploy its packs anew:", problems)


def refuse_commit(changes: Changes, also: Iterable[str] = ()) -> set[str]:
    """Returns the contents that the commit needs, with `also`."""
    needed = {*also, *(operation["after"]["sha"] for operation in changes.files if operation["after"])}
    needed.update(releases.contents(changes.views))
    refuse("Stored files are damaged, so nothing was stopped:", _damaged(changes, needed))
    refuse("The files cannot be replaced, so nothing was stopped:", _unwritable(changes))
    return needed


def refuse_switch(slot: Slot, changes: Changes, force: bool) -> set[str]:
    """The commit, and the revert that would follow a failure. Returns the contents that they need."""
    last_good = slot.kept_release(slot.service.last_good)
    replaced = base_changes(changes.survey, last_good.roots) if last_good else []  # by the vendor's files
    needed = refuse_commit(changes, releases.contents(last_good.roots) if last_good and not replaced else ())
    if slot.service.last_good and slot.supervisor and slot.supervisor.is_running() and not force:
        refuse(
            f"Release {slot.service.last_good} could not be started again after a failure, so its server was not "
            "stopped. Put this right, or set vllm_force_restart to go on without a release to revert to:",
            replaced or (_missing(last_good) if last_good else [f"{slot.store.folder} no longer holds its record."]),
        )
    return needed


def _missing(release: Release) -> Iterator[str]:
    server = release.server
    if not (server and server.argv):
        return
    if server.model and os.path.isabs(server.model) and serves(server) and not os.path.exists(server.model):
        yield f"The model {server.model} has changed or is gone."
    yield from models.missing(release)
    installs = runtime.of_release(release, server.argv[0])
    if absence := installs.absence():
        yield absence
        return
    try:
        found = [root.path for root in installs.find("vllm")]
    except FleetError as error:
        yield f"Its interpreter does not run. {error}"
        return
    if found[:1] != [release.root]:
        yield f"{server.argv[0]} would import {found[0] if found else 'no vLLM'}, and not {release.root}."


def _damaged(changes: Changes, needed: set[str]) -> Iterator[str]:
    """Content that the store lacks is taken from a live file that has it."""
    survey, lacking = changes.survey, set(changes.blobs.missing(needed))
    for path, root in (
        [*survey.state["roots"].items(), *changes.roots.items(), *changes.views.items()] if lacking else []
    ):
        base = survey.base(path, root)
        for relative in root["files"]:
            live = base.live(relative)
            if live and live["sha"] in lacking:
                changes.blobs.add_file(base.absolute(relative), live["sha"])
    for sha in sorted(needed):
        try:
            changes.blobs.check(sha)
        except FleetError as error:
            yield str(error)


def _unwritable(changes: Changes) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for operation in changes.files:
        if operation["after"]:
            sizes[operation["near"]] += os.path.getsize(changes.blobs.path(operation["after"]["sha"]))
    for folder in sorted(changes.folders_written()):
        if not os.access(folder, os.W_OK | os.X_OK):
            yield (
                f"{folder} is read-only, or not this user's. Make it writable, run with `become`, or leave the "
                "vendor's install alone with `vllm_install: beside`."
            )
        elif sizes[folder] > shutil.disk_usage(folder).free:
            yield f"The disk of {folder} lacks room for {sizes[folder] >> 20} MiB of new files. Free some space."
