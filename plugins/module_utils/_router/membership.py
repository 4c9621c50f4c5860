"""Takes one server out of a running router, or puts it back. The roster comes first, so a restart forgets nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Optional

from .._base import processes
from .._base.errors import FleetError, given
from .._store.store import Store
from . import keeper, roster, settings
from .roster import Member, Roster
from .settings import Installed
from .unit import Report, Unit


@dataclass(frozen=True)
class Move:
    router: str
    name: str
    url: Optional[str]  # None for taking out a host that the inventory gives no URL
    timeout: float


def take_out(store: Store, move: Move, check_mode: bool) -> dict[str, Any]:
    """Returns once the router begins no new request to the server. Those that have begun go on."""

    def without(before: Roster) -> Roster:
        known = before.members.get(move.name)  # the inventory may name the next release's port
        return before.with_member(move.name, Member(known.url if known else move.url, is_out=True))

    installed, after, changed = _record(store, move, without, check_mode)
    if not (installed and after):
        return _not_installed(move)
    unit, url = Unit(store, installed.service_name), after.members[move.name].url
    result = {"changed": changed, "msg": f"out of the router on {move.router}"}

    def is_out() -> bool:
        report = _report(unit, after)
        return url not in report.workers if report else not unit.is_running()

    if not (check_mode or processes.wait_until(is_out, move.timeout, 0.1)):
        raise FleetError(
            f"The router on {move.router} has not let go of {move.name} within {move.timeout:g} s. "
            f"See `journalctl -u {unit.name}` there, and restart it."
        )
    if not unit.is_running():
        result["warnings"] = [f"The router on {move.router} is not running. {move.name} will be out when it starts."]
    return result


def put_back(store: Store, move: Move, check_mode: bool) -> dict[str, Any]:
    """Returns once the router counts the server among its healthy workers."""
    url = given(move.url)
    member = Member(url, is_out=False)
    installed, after, changed = _record(store, move, lambda before: before.with_member(move.name, member), check_mode)
    if not (installed and after):
        return _not_installed(move)
    unit = Unit(store, installed.service_name)
    result = {"changed": changed, "msg": f"in the router on {move.router}, as {url}"}
    if check_mode:
        return result

    def is_in() -> bool:
        report = _report(unit, after)
        return bool(report and report.workers.get(url))

    if not processes.wait_until(is_in, move.timeout, 0.1):
        report = _report(unit, after)
        cause = (
            f"it cannot use {url}: {report.ailments.get(url, 'its own checks fail')}. Check vllm_address, "
            "vllm_host, and any firewall between them"
            if report
            else f"it is not running, or does not answer. See `journalctl -u {unit.name}` there, or run router.yml"
        )
        raise FleetError(f"The router on {move.router} has not taken {move.name} within {move.timeout:g} s: {cause}.")
    if keeper.ask(url, "/v1/models", installed.key.partition("\n")[0])[0] in (401, 403):
        result["warnings"] = [f"{move.name} refuses the key that the router on {move.router} has. Run router.yml."]
    return result


def _record(
    store: Store, move: Move, change: Callable[[Roster], Roster], check_mode: bool
) -> tuple[Installed | None, Roster | None, bool]:
    """The router's settings, the roster as it now is, and whether that has changed."""
    with store.locked(create=False):
        installed = store.read(Installed, settings.FILE)
        if installed is None:
            return None, None, False
        before = roster.read(store, move.router)
        if before is None:
            raise FleetError(f"{store.path(keeper.ROSTER)} is missing on {move.router}. Run router.yml.")
        after = change(before)
        if after != before and not check_mode:
            roster.write(store, after)
        return installed, after, after != before


def _report(unit: Unit, wanted: Roster) -> Report | None:
    """None until the keeper has acted on `wanted`."""
    report = unit.report()
    return report if report and report.revision >= wanted.revision else None


def _not_installed(move: Move) -> dict[str, Any]:
    return {"changed": False, "msg": f"{move.router} has no router yet, so there is nothing to tell. Run router.yml."}
