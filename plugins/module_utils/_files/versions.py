"""PEP 440 version specifiers, for nodes, which have no `packaging`. Pre-releases count as any other version."""

from __future__ import annotations

import operator
import re
from typing import Any, NamedTuple

from .._base.errors import FleetError

_VERSION = re.compile(
    r"v?(?:(?P<epoch>\d+)!)?(?P<release>\d+(?:\.\d+)*)"
    r"(?:[-_.]?(?P<stage>alpha|a|beta|b|rc|c|preview|pre)[-_.]?(?P<pre>\d*))?"
    r"(?:(?:-(?=\d)|[-_.]?(?:post|rev|r)[-_.]?)(?P<post>\d*))?"
    r"(?:[-_.]?dev[-_.]?(?P<dev>\d*))?(?:\+(?P<local>[a-z0-9._-]+))?"
)
_CLAUSE = re.compile(r"(===|==|!=|~=|<=|>=|<|>)\s*(\S+)")
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_STAGES = {"a": "a", "b": "b"}
_DEV_ONLY, _FINAL, _NEVER = ("", 0), ("z", 0), float("inf")


class _Version(NamedTuple):
    release: tuple[int, ...]  # led by the epoch
    suffix: tuple[Any, ...]  # pre, post and dev, in an order that sorts
    local: str | None

    def padded(self, length: int = 12) -> tuple[int, ...]:
        return (self.release + (0,) * length)[:length]

    @property
    def is_early(self) -> bool:
        return bool(self.suffix[0] != _FINAL or self.suffix[2] != _NEVER)


def _parse(text: str) -> _Version:
    match = _VERSION.fullmatch(text.strip().lower())
    if not match:
        raise FleetError(f"{text!r} is not a version that can be compared. Require it with ==={text}.")
    post, dev = (None if match[part] is None else int(match[part] or 0) for part in ("post", "dev"))
    pre = (_STAGES.get(match["stage"][0], "rc"), int(match["pre"] or 0)) if match["stage"] else _FINAL
    if pre == _FINAL and post is None and dev is not None:
        pre = _DEV_ONLY
    release = (int(match["epoch"] or 0), *map(int, match["release"].split(".")))
    local = match["local"] and ".".join(
        part.lstrip("0") if part.isdigit() else part for part in re.split(r"[-_.]", match["local"])
    )
    return _Version(release, (pre, -1 if post is None else post, _NEVER if dev is None else dev), local)


def _holds(found: _Version, sign: str, text: str) -> bool:
    if sign == "!=":
        return not _holds(found, "==", text)
    if text.endswith(".*"):
        prefix = _parse(text[:-2]).release
        return found.padded(len(prefix)) == prefix
    bound = _parse(text)
    left, right = (found.padded(), found.suffix), (bound.padded(), bound.suffix)
    if sign == "==":
        return left == right and bound.local in (None, found.local)
    if sign == "~=":
        return left >= right and found.padded(len(bound.release) - 1) == bound.release[:-1]
    if sign == "<" and not bound.is_early:  # nor any early version of the bound itself
        pre, post, __ = bound.suffix
        right = bound.padded(), (pre if post >= 0 else _DEV_ONLY, post, 0)
    if sign == ">" and bound.suffix[1:] == (-1, _NEVER) and (left[0], found.suffix[0]) == (right[0], bound.suffix[0]):
        return False  # nor a post-release of it
    return bool(_ORDER[sign](left, right))


def satisfies(version: str, specifier: str) -> bool:
    for clause in filter(None, map(str.strip, specifier.split(","))):
        match = _CLAUSE.fullmatch(clause)
        if not match:
            raise FleetError(f"{clause!r} is not a version specifier. Write one like '==0.6.3' or '>=0.6,<0.7'.")
        sign, text = match.groups()
        if not (version == text if sign == "===" else _holds(_parse(version), sign, text)):
            return False
    return True
