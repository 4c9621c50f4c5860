"""The program `launcher` in the state folder. Every service manager starts the server through it."""

# This is a program of its own and no module, so it prints.
# pylint: disable=ansible-bad-function

from __future__ import annotations

import os
import resource
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Sequence

from .._base import durable, paths, ports
from .._base.errors import FleetError, refuse
from .._engine.traits import API_KEY
from .._files import views
from .._files.base import Base
from .._records.phases import Phase
from .._records.release import Release, Server
from .._records.service import read_service
from .._slot import caches, secrets
from .._store import releases, transaction
from .._store.records import State
from .._store.store import Store
from .._supervisor import accounts, unit
from .._supervisor.process_group import INSTANCE
from .._supervisor.registry import serves, supervisor_of
from . import contained, tether, watchdog

USAGE = """usage: launcher [serve [FLAG ...]]   become the server; further flags are appended
       launcher start | stop | status   control it through its service manager
       launcher restart PID             replace that server, unless another has
       launcher sweep                   remove the server's container
       launcher recover                 finish or undo an interrupted commit"""
STARTED = "started"  # in the run folder. Its time is where the log of this start begins.


def recover(store: Store) -> None:
    # No lock unless there is a journal: the deploy that starts us is holding it.
    if store.interrupted:
        with store.locked(create=False):
            transaction.recover(store)


def _current(store: Store) -> tuple[State, Release, Server]:
    state = store.load()
    service = read_service(state, store.path("state.json"))
    release = releases.load(store, Release, service.release) if service.release else None
    if not (release and release.server and release.server.argv):
        raise FleetError(f"{store.folder} has no release to serve. Run the deploy playbook.")
    # This is its first record. Since then a kernel may lie in another view, and the GPUs belong to another group.
    server = replace(release.server, groups=(service.installed or release.server).groups)
    return state, replace(release, roots={**release.roots, **views.committed(state)}), server


def _refuse_stopped(store: Store) -> None:
    service = read_service(store.load(), store.path("state.json"))
    if service.stop and service.phase is Phase.KEPT_DOWN:
        raise FleetError(f"The server was stopped by {service.stop.who}. The start playbook brings it back.")


def check_files(state: State, release: Release) -> None:
    bases = [Base(path, root) for path, root in state["roots"].items() if root["owner"] == release.owner]
    problems = [f"{base.path} is now version {base.live_version}" for base in bases if base.replaced]
    problems += [f"{drift.path} was {drift.kind}" for base in bases for drift in base.drift()]
    problems += [f"{drift.path} was {drift.kind}" for drift in views.drift(state)]
    if problems:
        refuse(
            f"The files are not those of release {release.id}: {problems[0]}. Deploy again to repair them. "
            "If the server itself writes there, have it write to its $HOME. These differ:",
            problems[:50],
        )


def environment(store: Store, release: Release, inherited: dict[str, str]) -> dict[str, str]:
    env = {
        "HOME": store.path("home"),
        **caches.environment(store, release),
        **inherited,
        **release.env,
        **secrets.load(store),
        "FLEETOPS_VLLM_RELEASE": release.id,
        "FLEETOPS_VLLM_RUN_DIR": store.path("run"),
    }
    packages = contained.search_path(release) if release.image else views.search_path(release.roots)
    search = (store.path("witness"), *packages, env.get("PYTHONPATH"))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    return env


def _tidy(store: Store) -> None:
    for folder, keep in ((store.path("run"), []), (store.path(*caches.FOLDER), caches.in_use(store))):
        for name in set(paths.names(folder)).difference(keep):
            durable.remove_whole(os.path.join(folder, name))


def serve(store: Store, extra: Sequence[str]) -> None:
    recover(store)
    _refuse_stopped(store)
    state, release, server = _current(store)
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    supervisor = supervisor_of(store, server)
    if server.image:
        contained.wait_for_engine(supervisor)
    # These two begin while we may still be root, which restarting a plain process needs.
    if server.hang_timeout and not server.is_headless:
        watchdog.start(supervisor, lambda: secrets.load(store).get(API_KEY) or os.environ.get(API_KEY))
    if server.rank:
        tether.tie(supervisor, server.rank)
    account = accounts.lookup(server)
    if account and os.geteuid() == 0:  # an engine's client needs root again
        os.seteuid(account.uid) if server.image else account.assume()
    check_files(state, release)
    # A container's variables, such as its key and its GPUs, are its configuration. Anywhere else the release is.
    inherited = {name: value for name, value in os.environ.items() if name != "HOME"}
    if serves(server):
        inherited = {name: value for name, value in inherited.items() if name == INSTANCE}
    env = environment(store, release, inherited)
    ports.wait_until_free(server.host, server.port, server.reuses_address)
    secrets.refuse_exposure(server, env)
    _tidy(store)
    open(store.path("run", STARTED), "x").close()
    os.chdir(store.path("run"))  # `python -m` imports from the working folder first, and this one has no package
    print(f"launcher: starting release {release.id}", flush=True)
    if server.image:
        for folder in contained.caches(release):
            with suppress(OSError):  # as the server itself would try
                os.makedirs(folder, exist_ok=True)
        os.seteuid(os.getuid())
        contained.start(supervisor, release, [*server.argv, *extra], env, account)
    os.execve(server.argv[0], [*server.argv, *extra], env)


def _control(store: Store, command: str) -> None:
    with store.locked(create=False):
        transaction.recover(store)
        if command == "start":
            _refuse_stopped(store)
        supervisor = supervisor_of(store, _current(store)[2])
        if command == "stop" or not supervisor.is_running():
            supervisor.stop()  # before a start too, for workers that have outlived their server
            if command == "start":
                supervisor.start(None)


def _restart(store: Store, pid: str) -> None:
    """A deploy may have replaced that server while we waited for the lock."""
    with store.locked(create=False):
        supervisor = supervisor_of(store, _current(store)[2])
        if supervisor.has_started(int(pid)):
            supervisor.stop()
            supervisor.start(None)


def _status(store: Store) -> int:
    """Takes no lock, so that it also answers during a deploy."""
    __, release, server = _current(store)
    main = supervisor_of(store, server).main()
    print(f"release {release.id}: " + (f"running, pid {main.pid}" if main else "stopped"))
    return 0 if main else 3


def main() -> int:
    store = Store(os.path.dirname(os.path.realpath(sys.argv[0])))
    words = sys.argv[1:]
    command, *extra = words if words and not words[0].startswith("--") else ["serve", *words]
    try:
        if command == "serve":
            serve(store, extra)
        elif command == "recover" and not extra:
            recover(store)
        elif command == "sweep" and not extra:
            supervisor_of(store, _current(store)[2]).remove_container()
        elif command in ("start", "stop") and not extra:
            _control(store, command)
            _status(store)
        elif command == "restart" and len(extra) == 1 and extra[0].isdecimal():
            _restart(store, extra[0])
        elif command == "status" and not extra:
            return _status(store)
        else:
            print(USAGE, file=sys.stderr)
            return 2
    except (FleetError, OSError) as error:
        print(f"launcher: {error}", file=sys.stderr)
        return unit.REFUSED if isinstance(error, FleetError) else 1
    return 0
