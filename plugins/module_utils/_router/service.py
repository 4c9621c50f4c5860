"""Installs, changes and removes a router."""

from __future__ import annotations

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Dict, List, Optional

from .._base import durable, paths, ports, processes
from .._base.errors import FleetError, refuse
from .._store import migrations
from .._store.store import Store
from .._supervisor import systemctl
from . import asking, configuration, haproxy, roster
from .haproxy import HAProxy
from .roster import Member, Roster, Settings

OURS = (roster.FILE, haproxy.FILE, haproxy.CORE_FILE, configuration.PARTS)
Units = Dict[systemctl.Unit, Dict[str, str]]  # each with its files


@dataclass(frozen=True)
class Order:
    router: str  # its inventory name
    settings: Settings
    members: Dict[str, Member] = field(default_factory=dict)  # where the inventory has them, by name
    ranks: List[str] = field(default_factory=list)  # the other hosts of their replicas
    timeout: float = 0


@dataclass(frozen=True)
class Outcome:
    changed: bool
    msg: str = ""
    warnings: List[str] = field(default_factory=list)
    members: Dict[str, str] = field(default_factory=dict)  # in, out or down
    proved: List[str] = field(default_factory=list)
    restarted: Optional[bool] = None
    lacks_haproxy: bool = False
    has_other_keys: bool = False  # which neither this run nor its server has any more


class Service:
    def __init__(self, store: Store, order: Order, script: str, keys: list[str], certificate: str) -> None:
        self.store, self.order, self.settings = store, order, order.settings
        self.keys, self.certificate = keys, certificate
        self.haproxy = HAProxy(store, order.settings.service_name, script)
        self.unit, self.mark = self.haproxy.door.unit, f" {store.folder}/"
        self.warnings: list[str] = []
        self.silences: dict[str, str] = {}  # why these members have not answered

    def check(self) -> Outcome:
        """All that can be refused before anything is installed."""
        self.settings.check(bool(self.keys))
        self._refuse_host()
        self._refuse_foreign_folder()
        before = self._before()
        if before:
            self._refuse_change(before)
        held = (before.settings.port, before.settings.metrics_port) if before and self.unit.main() else ()
        _refuse_port("vllm_router_", self.settings.listen, self.settings.port, held)
        _refuse_port("vllm_router_metrics_", self.settings.metrics_listen, self.settings.metrics_port, held)
        program = haproxy.program()
        if program:
            haproxy.refuse_unfit(program)
        return Outcome(False, lacks_haproxy=not program)

    def install(self, check_mode: bool) -> Outcome:
        if self.check().lacks_haproxy:
            if check_mode:
                return Outcome(True, restarted=True)
            raise FleetError("This host has no program haproxy. Install the distribution's package, and run again.")
        with self.store.locked(create=not check_mode):
            before = self._before()
            wanted = self._wanted(before)
            units = {each.unit: each.unit_files(self.settings.stop_timeout) for each in self.haproxy.instances}
            starts = not self.haproxy.is_running
            is_installed = all(unit.is_current(files) for unit, files in units.items())
            is_current = is_installed and self.haproxy.is_current(self.haproxy.configuration(wanted))
            changed = starts or wanted != before or not is_current
            if check_mode:
                return Outcome(changed, warnings=self.warnings, restarted=starts)
            self.haproxy.apply(wanted)
            self._start(units) if starts else _install(units)
            migrations.remove_former_router(self.store)
        states = self._states(wanted)
        serving = [wanted.members[name] for name, state in states.items() if state == "in"]
        if not serving:
            self.warnings.append("No server is in the router yet, so no request through it was tried.")
        return Outcome(changed, "", self.warnings, states, asking.prove(wanted, serving), starts)

    def remove(self, check_mode: bool) -> Outcome:
        with self.store.locked(create=False):
            self._refuse_foreign_folder()
            installed = self.store.read_disposable(Roster, roster.FILE) or self._former()
            names = {self.settings.service_name, *([installed.settings.service_name] if installed else [])}
            named = (systemctl.Unit(name + end) for name in names for end in ("", configuration.CORE))
            units = [unit for unit in named if unit.is_ours(self.mark)]
            changed = bool(units) or os.path.isdir(self.store.folder)
            if changed and not check_mode:
                for unit in units:
                    unit.stop(self.settings.stop_timeout)
                    unit.uninstall()
                if os.path.isdir(self.store.folder):
                    shutil.rmtree(self.store.folder)
        return Outcome(changed, "the router is removed" if changed else "there is no router")

    def _before(self) -> Roster | None:
        return roster.read(self.store, self.order.router) or self._former()

    def _former(self) -> Roster | None:
        return migrations.roster(self.store, Roster, self.order.router)

    def _refuse_host(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_./-]+", self.store.folder):
            raise FleetError(
                f"The router cannot run from {self.store.folder!r}. Give vllm_router_state_dir a path of letters, "
                "digits, `_`, `.` and `-`."
            )
        if not systemctl.is_running():
            raise FleetError("systemd is not running on this host, and the router needs it. Name another host.")
        if os.geteuid() != 0:
            raise FleetError("The router's systemd unit needs root. Set ansible_become for this host.")
        for foreign in filter(None, (each.unit.foreign(self.mark) for each in self.haproxy.instances)):
            raise FleetError(
                f"{foreign} exists, and does not belong to the router in {self.store.folder}. Choose another "
                "vllm_router_service_name, or remove that unit."
            )

    def _refuse_foreign_folder(self) -> None:
        found = paths.names(self.store.folder)
        refuse(
            f"{self.store.folder} must be the router's alone, and nothing was changed. Move these away, or choose "
            "another vllm_router_state_dir:",
            sorted(set(found) - {name + end for name in (*OURS, *migrations.ROUTER_FILES) for end in ("", ".new")})[:5],
        )

    def _refuse_change(self, before: Roster) -> None:
        name, anew = before.settings.service_name, "run router.yml with `-e vllm_router_state=absent`, and then without"
        if name != self.settings.service_name and systemctl.Unit(name).is_ours(self.mark):
            raise FleetError(f"The router in {self.store.folder} is called {name}. To rename it, {anew}.")
        if before.keys and not (self.keys or self.settings.allow_unauthenticated):
            raise FleetError(
                "The router has a key, and its servers' vllm_api_key is unset or empty in this run. Give the run that "
                "variable, or set vllm_router_allow_unauthenticated to take the key away."
            )
        if before.certificate and not self.certificate:
            raise FleetError(
                "The router speaks TLS, and vllm_router_certificate is unset or empty in this run. Give the run that "
                f"variable. To go back to plain HTTP, {anew}."
            )

    def _wanted(self, before: Roster | None) -> Roster:
        known = before or Roster(self.order.router, self.settings, {})
        keys = [*self.keys, *known.keys, *known.removed_keys]
        names = [*self.order.members, *(name for name in self.order.ranks if name in known.members)]
        with ThreadPoolExecutor(32) as pool:
            found = pool.map(lambda name: self._member(name, known.members.get(name), keys), names)
            members = {name: member for name, member in zip(names, found) if member}
        wanted = replace(known, settings=self.settings, members=members, certificate=self.certificate)
        wanted = wanted.with_keys(self.keys)
        answering = [name for name in members if name not in self.silences]
        if answering and not wanted.serves(self.keys):
            raise FleetError(
                f"{answering[0]} and the router's other servers refuse this run's vllm_api_key, so no request would be "
                "answered. Nothing was changed. Deploy the key, which gives it to the router too."
            )
        return wanted

    def _member(self, name: str, known: Member | None, keys: list[str]) -> Member | None:
        """A server that the inventory has moved or made a rank, but no deploy yet, stays where it still answers."""
        listed = self.order.members.get(name)
        if listed and known:
            trust = listed.trust or (known.trust if listed.is_secured else None)
            listed = replace(known, url=listed.url, trust=trust)
        if listed:
            try:
                return asking.learn(listed, keys)
            except asking.Silent as error:
                self.silences[name] = str(error)
        others = [member.url for other, member in self.order.members.items() if other != name]
        if known and known.url and known != listed and known.url not in others:
            with suppress(asking.Silent):
                kept = asking.learn(known, keys)
                why = self.silences.pop(name, "")
                self.warnings.append(
                    f"{name} answers at {known.url} as before, and not at {listed.url} as the inventory says: {why}. "
                    "The router keeps the first."
                    if listed
                    else f"{name} is no head in the inventory, but answers. The router keeps it."
                )
                return kept
        has_moved = listed and known and listed.url != known.url
        return replace(listed, cards=[]) if listed and has_moved else listed

    def _start(self, units: Units) -> None:
        """If vllm-router ran before, it comes back should HAProxy fail."""
        former = systemctl.text(self.unit.file) if self._former() else None
        began = time.time()
        self.unit.stop(self.settings.stop_timeout)
        _install(units)
        try:
            self.unit.start()
        except FleetError as error:
            log = self.haproxy.log(began)
            if former:
                self.unit.stop(0)
                self.haproxy.core.unit.uninstall()
                self.unit.install({self.unit.file: former})
                durable.remove(self.store.path(roster.FILE))
                self.unit.start()
            now = "vllm-router runs again" if former else "systemd keeps trying"
            raise FleetError(f"The router did not start, and {now}. Its log:\n{log}") from error

    def _states(self, wanted: Roster) -> dict[str, str]:
        up = [name for name, member in wanted.members.items() if not member.is_out and name not in self.silences]
        processes.wait_until(lambda: not self.haproxy.ailments(up), self.order.timeout, 0.1)
        refuse(
            "The router runs, but cannot use servers that answer:",
            (haproxy.advice(name, wanted.members[name], why) for name, why in self.haproxy.ailments(up).items()),
        )
        states = {}
        for name, member in wanted.members.items():
            states[name] = "out" if member.is_out else "down" if name in self.silences else "in"
            if member.stays_out:
                continue
            if member.is_out:
                self.warnings.append(
                    f"{name} is out of the router. Unless a run is working on it, restart it, or run the task file "
                    "put_back of the role vllm_router for it."
                )
            elif name in self.silences:
                when = (
                    "once it is up" if member.cards else "when it is deployed or started, or when router.yml finds it"
                )
                self.warnings.append(
                    f"The router cannot use {name} at {member.url}: {self.silences[name]}. It takes that server "
                    f"{when}. If it is up, check its vllm_host and vllm_address."
                )
            elif not any(map(member.accepts, wanted.keys or [""])):
                self.warnings.append(f"{name} refuses every key that the router has, and gets no request. Deploy it.")
        return states


def _install(units: Units) -> None:
    for unit, files in units.items():
        unit.install(files)


def _refuse_port(prefix: str, address: str, port: int, held: tuple[int, ...]) -> None:
    """`held` are the ports of the router that is running."""
    try:
        is_free = ports.can_bind(address, port)
    except FleetError as error:
        raise FleetError(f"This host has no address {address}. Correct {prefix}listen.") from error
    if not (is_free or port in held):
        names = ", ".join(processes.describe(process.pid) for process in ports.holders(address, port))
        raise FleetError(f"Port {port} is held by {names or 'another process'}. Stop it, or change {prefix}port.")
