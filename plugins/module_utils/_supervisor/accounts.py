"""The account under which the server runs, and the folders that it may write."""

from __future__ import annotations

import grp
import os
import pwd
from contextlib import suppress
from dataclasses import dataclass
from typing import ContextManager, List

from .._base import children, durable, locks
from .._base.children import Account
from .._base.errors import FleetError
from .._records.release import Server
from .._store.store import Store

FILE = "accounts.json"
TIMEOUT = 60
ENV = {"PATH": children.SYSTEM_PATH}
IN_USE = 8  # userdel's exit status


@dataclass(frozen=True)
class Accounts:
    created: List[str]


def exists(user: str) -> bool:
    with suppress(KeyError):
        return bool(pwd.getpwnam(user))
    return False


def lookup(server: Server | None) -> Account | None:
    """None where the server runs as whoever starts it."""
    if not (server and server.user):
        return None
    try:
        user = pwd.getpwnam(server.user)
        extra = [grp.getgrnam(name).gr_gid for name in server.groups]
    except KeyError as error:
        raise FleetError(f"The service's account or group is gone ({error}). Deploy again to create it.") from error
    return Account(user.pw_uid, user.pw_gid, sorted({*os.getgrouplist(user.pw_name, user.pw_gid), *extra}))


def one_at_a_time() -> ContextManager[bool]:
    """Servers of a machine share accounts. Two useradds of one name can both succeed, and the second changes its id."""
    return locks.locked("/etc/", 5 * TIMEOUT)


def prepare(store: Store, server: Server | None) -> Account | None:
    """Create a system account if need be. An existing account is used as it is, but with our home."""
    if not (server and server.user):
        return None
    with one_at_a_time():
        if not exists(server.user):
            store.write(Accounts(sorted({*created(store), server.user})), FILE)
            has_group = any(group.gr_name == server.user for group in grp.getgrall())
            group = ["--gid", server.user] if has_group else ["--user-group"]
            home = ["--no-create-home", "--home-dir", store.path("home"), "--shell", "/usr/sbin/nologin"]
            children.run_checked(["useradd", "--system", *group, *home, server.user], TIMEOUT, ENV)
        return lookup(server)


def give_folders(store: Store, account: Account | None) -> None:
    """Only while the server is stopped."""
    uid, gid = account[:2] if account else (os.geteuid(), os.getegid())
    for folder in (store.path("home"), store.path("run")):
        durable.make_folder(folder, 0o700)
        if os.stat(folder).st_uid != uid:
            children.run_checked(["chown", "-hR", f"{uid}:{gid}", folder], 3600)


def hand_over(store: Store, heir: Store, user: str | None) -> None:
    if user and user in created(store):
        heir.write(Accounts(sorted({*created(heir), user})), FILE)
        store.write(Accounts([each for each in created(store) if each != user]), FILE)


def remove_created(store: Store) -> None:
    for user in filter(exists, created(store)):
        finished = children.run(["userdel", user], TIMEOUT, ENV)
        if finished.status == IN_USE:
            raise FleetError(
                f"The account {user} cannot be deleted, since another process runs as it. "
                f"End that process, and run remove again.\n{finished.output.strip()}"
            )
        if not finished.ok:
            raise FleetError(f"`userdel {user}` {finished.explain()}")


def created(store: Store) -> list[str]:
    return (store.read(Accounts, FILE) or Accounts([])).created
