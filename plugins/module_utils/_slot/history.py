"""A node's past deploys, oldest first."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from .._base.errors import FleetError
from .._records.service import TICK, Deploy

MAX_DEPLOYS = 200


def standing(history: Sequence[Deploy]) -> list[Deploy]:
    return [deploy for deploy in history if not deploy.undone]


def top(history: Sequence[Deploy]) -> Deploy | None:
    return next(reversed(standing(history)), None)


def on_top(history: Sequence[Deploy], deploy: Deploy) -> Deploy:
    """`deploy`, later than every one that stands, whatever its caller's clock said."""
    return replace(deploy, time=max([deploy.time, *(each.time + TICK for each in standing(history))]))


def with_deploy(history: Sequence[Deploy], deploy: Deploy) -> list[Deploy]:
    others = [each for each in history if each.id != deploy.id or not each.undone]
    return sorted([*others, deploy], key=lambda each: each.time)[-MAX_DEPLOYS:]


def release_as_of(history: Sequence[Deploy], when: float) -> str:
    served = top(undone_after(history, when))
    if served is None:
        raise FleetError(
            "This node has no verified release from that time. Leave it out with --limit, or deploy to it."
        )
    return served.release


def undone_after(history: Sequence[Deploy], when: float) -> list[Deploy]:
    """A deploy that was undone stands again only if it is the one asked for."""
    return [replace(each, undone=each.time > when) if each.time >= when else each for each in history]
