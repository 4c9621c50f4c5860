"""The one exception that an operator is meant to read."""

from __future__ import annotations

from typing import Any, Iterable, TypeVar

_T = TypeVar("_T")

MAKE_ROOM = "Free some space, or first deploy the release in service with a lower vllm_keep_releases."


class FleetError(Exception):
    """A refusal or failure whose message says what was found, where, and what to do next.

    Modules and actions show it without a traceback, and add `details` to their result.
    """

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details

    @property
    def problems(self) -> list[str]:
        """What `refuse` listed, or else the message."""
        return list(self.details.get("problems", [str(self)]))


class Damaged(FleetError):
    """A stored file is not what we wrote. Whoever can do without it drops it."""

    def __init__(self, path: str, how: object, advice: str = "Restore it from a backup.") -> None:
        super().__init__(f"{path} is damaged: {how}. {advice}")
        self.path, self.how = path, how


def refuse(headline: str, problems: Iterable[str], **details: Any) -> None:
    """Raise one error that lists every distinct problem. Do nothing if there is none."""
    distinct = list(dict.fromkeys(problems))
    if distinct:
        listing = "\n".join("- " + problem.replace("\n", "\n  ") for problem in distinct)
        raise FleetError(f"{headline}\n{listing}", problems=distinct, **details)


def given(value: _T | None) -> _T:
    """For what an earlier step has always set."""
    if value is None:
        raise AssertionError("fleetops.vllm has taken a step out of order")
    return value


def tail(text: str, lines: int = 40) -> str:
    """The end of a log or of a program's output, short enough for an error message."""
    return "\n".join(line[:500] for line in text.strip().splitlines()[-lines:])
