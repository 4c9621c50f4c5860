"""Installs, changes and removes a router."""

from __future__ import annotations

import inspect
import json
import os
import shutil
import time
from dataclasses import dataclass
from typing import Any, Dict, List, Optional

from .._base import digests, durable, ports, processes
from .._base.blanking import Blanker
from .._base.errors import FleetError, refuse
from .._runtime import environments, wheel_cache
from .._store import codec
from .._store.records import FORMAT
from .._store.store import Store
from . import keeper, proof, roster, settings, unit
from .roster import Roster
from .settings import Installed, Settings
from .unit import Report, Unit

FOLDERS = (environments.FOLDER, wheel_cache.FOLDER)
FILES = tuple(name + end for name in (keeper.ROSTER, unit.KEEPER, settings.FILE) for end in (".new", ""))


@dataclass(frozen=True)
class Order:
    router: str  # its inventory name
    settings: Settings
    members: Dict[str, str]  # URLs, by inventory name
    ranks: List[str]  # the other hosts of their replicas
    timeout: float
    python: Optional[str] = None  # once its environment is made


class Service:
    def __init__(self, store: Store, order: Order, key: str) -> None:
        self.store, self.order, self.settings, self.key = store, order, order.settings, key
        self.unit = Unit(store, order.settings.service_name)
        self.warnings: list[str] = []

    def check(self) -> dict[str, Any]:
        """All that can be refused before anything is downloaded."""
        self.settings.check(self.key)
        self.unit.check()
        self._refuse_foreign_folder()
        roster.read(self.store, self.order.router)
        installed = self.store.read_disposable(Installed, settings.FILE)
        if (
            installed
            and installed.service_name != self.unit.name
            and Unit(self.store, installed.service_name).is_ours()
        ):
            raise FleetError(
                f"The router in {self.store.folder} is called {installed.service_name}. To rename it, run router.yml "
                "with `-e vllm_router_state=absent`, and then without."
            )
        if installed and installed.key and not (self.key or self.settings.allow_unauthenticated):
            raise FleetError(
                "The router has a key, and its servers' vllm_api_key is unset or empty in this run. Give the run that "
                "variable, or set vllm_router_allow_unauthenticated to take the key away."
            )
        held = (installed.port, installed.metrics_port) if installed and self.unit.is_running() else ()
        _refuse_port("vllm_router_", self.settings.listen, self.settings.port, held)
        _refuse_port("vllm_router_metrics_", self.settings.metrics_listen, self.settings.metrics_port, held)
        return {"changed": False}

    def install(self, python: str, check_mode: bool) -> dict[str, Any]:
        stamp, files = self._files(python)
        with self.store.locked(create=not check_mode):
            before, report = roster.read(self.store, self.order.router), self.unit.report()
            fresh = Roster(self.order.router, report.revision + 1 if report else 0, {})
            after = (before or fresh).with_urls(self._urls(before or fresh))
            stale = {path: text for path, text in files.items() if unit.text(path) != text}
            restarts = report is None or report.stamp != stamp
            enables = self.unit.file in stale or not self.unit.is_enabled()
            changed = bool(after != before or stale or restarts or enables)
            if check_mode:
                return {"changed": changed, "restarted": restarts, "warnings": self.warnings}
            if after != before:
                roster.write(self.store, after)
            earlier = {path: unit.text(path) for path in stale}
            self._write(stale)
            if enables:
                self.unit.enable()
            if restarts:
                self._restart(earlier)
            environments.collect(self.store, [python])
        return {"changed": changed, "restarted": restarts, **self._prove(after), "warnings": self.warnings}

    def remove(self, check_mode: bool) -> dict[str, Any]:
        with self.store.locked(create=False):
            self._refuse_foreign_folder()
            installed = self.store.read_disposable(Installed, settings.FILE)
            names = {self.unit.name, installed.service_name} if installed else {self.unit.name}
            units = [each for each in (Unit(self.store, name) for name in names) if each.is_ours()]
            changed = bool(units) or os.path.isdir(self.store.folder)
            if changed and not check_mode:
                for each in units:
                    each.uninstall()
                if os.path.isdir(self.store.folder):
                    shutil.rmtree(self.store.folder)
        return {"changed": changed, "msg": "the router is removed" if changed else "there is no router"}

    def _refuse_foreign_folder(self) -> None:
        found = os.listdir(self.store.folder) if os.path.isdir(self.store.folder) else []
        refuse(
            f"{self.store.folder} must be the router's alone, and nothing was changed. Move these away, or choose "
            "another vllm_router_state_dir:",
            sorted(set(found).difference(FILES, FOLDERS))[:5],
        )

    def _files(self, python: str) -> tuple[str, dict[str, str]]:
        """Their stamp, and each one's text by its path."""
        files = {
            self.store.path(unit.KEEPER): inspect.getsource(keeper),
            self.unit.file: self.unit.render(python, self.settings.stop_timeout),
        }
        given = {**codec.encode(self.settings), "state_dir": self.store.folder, "key": self.key}
        stamp = digests.of_value([files, given])
        record = {**codec.encode(Installed(**given, stamp=stamp)), "format": FORMAT}
        return stamp, {self.store.path(settings.FILE): json.dumps(record, sort_keys=True), **files}

    def _write(self, files: dict[str, str]) -> None:
        for path, text in files.items():
            durable.write(path, text.encode(), 0o400 if path == self.store.path(settings.FILE) else 0o644)

    def _urls(self, before: Roster) -> dict[str, str]:
        """A server that the inventory has moved, but no deploy yet, keeps the URL at which it still answers."""
        urls = dict(self.order.members)
        former = {name: member.url for name, member in before.members.items() if name in urls}
        moved = {name: url for name, url in former.items() if url and url not in urls.values()}
        ailing = keeper.ailments([*moved.values(), *(urls[name] for name in moved)])
        for name, url in moved.items():
            if urls[name] in ailing and url not in ailing:
                self.warnings.append(f"{name} answers at {url}, and not at {urls[name]}. The router keeps the first.")
                urls[name] = url
        return {**urls, **self._former_heads(before, urls)}

    def _former_heads(self, before: Roster, urls: dict[str, str]) -> dict[str, str]:
        """Those that still answer, because no deploy has made them a rank yet, or a rollback has undone that."""
        former = {name: member.url for name, member in before.members.items() if name in self.order.ranks}
        free = {name: url for name, url in former.items() if url and url not in urls.values()}
        ailing = keeper.ailments(free.values())
        kept = {name: url for name, url in free.items() if url not in ailing}
        self.warnings += [f"{name} is no head in the inventory, but answers. The router keeps it." for name in kept]
        return kept

    def _restart(self, earlier: dict[str, str | None]) -> None:
        """A router that does not come up, or lets strangers in, gives way to the one before it."""
        began = time.time()
        if not self.unit.restart(self.settings.stop_timeout):
            log = Blanker({"key": self.key})(self.unit.log(began))
            raise FleetError(
                f"The router did not start. {self._revert(earlier) if earlier else 'systemd keeps trying.'} Its "
                "account has no privileges, and must be able to read vllm_router_python and the state folder, outside "
                f"/home, /root and /tmp. Its log:\n{log}"
            )
        try:
            if self.key:
                proof.refuses_strangers(self.settings.url)
        except FleetError as error:
            raise FleetError(f"{error}\n{self._revert(earlier)}") from error

    def _revert(self, earlier: dict[str, str | None]) -> str:
        """`earlier` has the texts that this run has replaced, and None for a file that is new."""
        texts = {path: text for path, text in earlier.items() if text is not None}
        if not texts or texts != earlier:
            self.unit.uninstall()
            durable.remove(self.store.path(settings.FILE))
            return "No router runs now."
        self._write(texts)
        self.unit.enable()
        is_up = self.unit.restart(self.settings.stop_timeout)
        return "It runs again as it did before." if is_up else "It does not start with its earlier settings either."

    def _prove(self, wanted: Roster) -> dict[str, Any]:
        report, url = self._settled(wanted), self.settings.url
        members = {}
        for name, member in wanted.members.items():
            members[name] = "out" if member.is_out else "in" if report.workers.get(str(member.url)) else "down"
            if member.is_out:
                self.warnings.append(
                    f"{name} is out of the router. If no run is working on it, deploy it with vllm_force_restart=true, "
                    "or run the task file put_back of the role vllm_router for it."
                )
            if members[name] == "down":
                cause = report.ailments.get(str(member.url), "its own checks fail")
                self.warnings.append(
                    f"The router cannot use {name} at {member.url}: {cause}. "
                    "It takes that server once it is up. If it is up, check its vllm_host and vllm_address."
                )
        proved = []
        if self.key:
            proof.refuses_strangers(url)
            proved.append("a request without the key is refused")
        if "in" in members.values():
            proved.append(f"{proof.answers(url, self.key.splitlines()[-1] if self.key else '')} is answered")
        else:
            self.warnings.append("No server is in the router yet, so no request through it was tried.")
        return {"members": members, "proved": proved}

    def _settled(self, wanted: Roster) -> Report:
        """The keeper's report, once it has acted on the roster."""
        reports: list[Report] = []

        def has_acted() -> bool:
            reports[:] = filter(None, [self.unit.report()])
            return any(report.revision >= wanted.revision for report in reports)

        if not processes.wait_until(has_acted, self.order.timeout, 0.1):
            raise FleetError(
                f"The router has not taken its members within {self.order.timeout:g} s. "
                f"See `journalctl -u {self.unit.name}`, and restart it."
            )
        return reports[0]


def _refuse_port(prefix: str, address: str, port: int, held: tuple[int, ...]) -> None:
    """`held` are the ports of the router that is running."""
    try:
        is_free = ports.can_bind(address, port)
    except FleetError as error:
        raise FleetError(f"This host has no address {address}. Correct {prefix}listen.") from error
    if not (is_free or port in held):
        names = ", ".join(processes.describe(process.pid) for process in ports.holders(address, port))
        raise FleetError(f"Port {port} is held by {names or 'another process'}. Stop it, or change {prefix}port.")
