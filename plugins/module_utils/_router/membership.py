"""What a rollout tells a router: that a server leaves, that it is back, and which keys are no longer in use."""

from __future__ import annotations

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Iterator

from .._base import processes
from .._base.errors import FleetError
from .._store import migrations
from .._store.store import Store
from . import asking, haproxy, roster
from .haproxy import HAProxy
from .roster import Member, Roster
from .service import Outcome


@dataclass(frozen=True)
class Move:
    router: str
    name: str
    member: Member  # where it is now. It has no URL if the inventory gives it none.
    timeout: float
    stays_out: bool = False


class Membership:
    def __init__(self, store: Store, move: Move, script: str, keys: list[str], check_mode: bool) -> None:
        self.store, self.move, self.script, self.keys, self.check_mode = store, move, script, keys, check_mode
        self.absent = Outcome(False, f"{move.router} has no router yet, so there is nothing to tell. Run router.yml.")

    def take_out(self) -> Outcome:
        """Returns once the router begins no new request to the server. Those that have begun go on."""
        move = self.move
        with self._roster() as before:
            if before is None:
                return self.absent
            known = before.members.get(move.name, move.member)  # the inventory may name the next release's port
            out = replace(known, is_out=True, stays_out=move.stays_out)
            changed = self._change(before, before.with_member(move.name, out))
        warning = f"The router on {move.router} is not running. {move.name} will be out when it starts."
        is_stopped = not self._haproxy(before).is_running
        return Outcome(changed, f"out of the router on {move.router}", [warning] * is_stopped)

    def put_back(self) -> Outcome:
        """Returns once the router sends the server the requests for the models and the keys that it has now."""
        move, deadline = self.move, time.monotonic() + self.move.timeout
        with self._roster() as before:
            if before is None:
                return self.absent
        message = f"in the router on {move.router}, as {move.member.url}"
        known = before.members.get(move.name, move.member)
        member = replace(known, url=move.member.url, trust=move.member.trust, is_out=False, stays_out=False)
        if self.check_mode:
            return Outcome(member != before.members.get(move.name), message)
        member = self._learn(member, [*self.keys, *before.keys, *before.removed_keys], deadline)
        with self._roster() as before:
            if before is None:
                return self.absent
            after = self._with_keys(before.with_member(move.name, member), member)
            changed = self._change(before, after)
        running = self._haproxy(after)
        if not processes.wait_until(
            lambda: not running.ailments([move.name]), max(1, deadline - time.monotonic()), 0.05
        ):
            stopped = f"it is not running. See `journalctl -u {running.name}` there, or run router.yml."
            why = running.ailments([move.name]).get(move.name, "")
            raise self._failure(haproxy.advice(move.name, member, why) if running.is_running else stopped)
        is_usable = any(map(member.accepts, after.keys or [""]))
        warnings = [f"{move.name} refuses every key that the router has, and gets no request. Deploy it."]
        dropped = [key for key in after.keys if key not in self.keys and not member.accepts(key)]
        has_other_keys = any(map(member.accepts, self.keys)) and bool(dropped)
        return Outcome(changed, message, [] if is_usable else warnings, has_other_keys=has_other_keys)

    def keep_keys(self) -> Outcome:
        """Only those that the inventory has for any member. A stopped server must not keep another one valid."""
        with self._roster() as before:
            if before is None:
                return self.absent
            after = before.with_keys([key for key in before.keys if key in self.keys] or before.keys)
            return Outcome(self._change(before, after))

    def _learn(self, member: Member, keys: list[str], deadline: float) -> Member:
        while True:
            try:
                return asking.learn(member, keys)
            except asking.Silent as error:
                if time.monotonic() >= deadline:
                    raise self._failure(haproxy.advice(self.move.name, member, str(error))) from error
            time.sleep(0.5)

    def _with_keys(self, wanted: Roster, member: Member) -> Roster:
        """A server that has reverted to removed keys brings them back only if no other has the inventory's."""
        taken = [key for key in self.keys if member.accepts(key)]
        if not taken and not wanted.serves(wanted.keys):
            return wanted.with_keys(member.keys or [])
        return wanted.with_keys([*wanted.keys, *taken])

    def _failure(self, cause: str) -> FleetError:
        move = self.move
        return FleetError(f"The router on {move.router} has not taken {move.name} within {move.timeout:g} s: {cause}")

    @contextmanager
    def _roster(self) -> Iterator[Roster | None]:
        with self.store.locked(create=False):
            found = roster.read(self.store, self.move.router)
            if found is None:
                migrations.refuse_former_router(self.store, self.move.router)
            if found is None and os.path.exists(self.store.path(haproxy.FILE)):
                raise FleetError(f"{self.store.path(roster.FILE)} is missing on {self.move.router}. Run router.yml.")
            yield found

    def _haproxy(self, of: Roster) -> HAProxy:
        return HAProxy(self.store, of.settings.service_name, self.script)

    def _change(self, before: Roster, after: Roster) -> bool:
        if not self.check_mode:
            self._haproxy(after).apply(after)
        return after != before
