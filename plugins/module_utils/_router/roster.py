"""Which servers a router has, and which of them are out. The keeper reads this file, and makes it so."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Dict, Mapping, Optional

from .._base.errors import Damaged, FleetError
from .._store.store import Store
from .keeper import ROSTER


@dataclass(frozen=True)
class Member:
    url: Optional[str]  # None once another member has it
    is_out: bool


@dataclass(frozen=True)
class Roster:
    router: str  # its inventory name
    revision: int
    members: Dict[str, Member]  # by inventory name

    def with_members(self, members: dict[str, Member]) -> Roster:
        return self if members == self.members else replace(self, revision=self.revision + 1, members=members)

    def with_member(self, name: str, member: Member) -> Roster:
        """A URL has one owner. Otherwise a host's former name would keep its server in."""
        others = {
            key: replace(each, url=None) if each.url == member.url else each for key, each in self.members.items()
        }
        return self.with_members({**others, name: member})

    def with_urls(self, urls: Mapping[str, str]) -> Roster:
        """Exactly these members. Those that are out stay out."""
        out = {name for name, member in self.members.items() if member.is_out}
        return self.with_members({name: Member(url, name in out) for name, url in urls.items()})


def read(store: Store, router: str) -> Roster | None:
    try:
        roster = store.read(Roster, ROSTER)
    except Damaged as error:
        raise Damaged(error.path, error.how, "Delete it and run router.yml, which puts every member in.") from error
    if roster and roster.router != router:
        raise FleetError(
            f"{store.folder} holds the router of {roster.router}, and not of {router}. Give each router on a machine "
            "its own vllm_router_state_dir, vllm_router_service_name and ports. If the host was renamed, run "
            "router.yml with `-e vllm_router_state=absent`, and then without."
        )
    return roster


def write(store: Store, roster: Roster) -> None:
    store.write(roster, ROSTER)
