"""A pack as the controller hands it to a node: validated, with every source replaced by its SHA-256.

Paths called `path` are clean target paths. This form travels with each run and is no public interface.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Union

from .._base import digests

_SET_BY_SHELL = ("interpreter", "executables", "links", "at", "fail_on", "accept", "pinned")


class _Limit(TypedDict, total=False):
    when: dict[str, str]  # import name to version specifier


class _Step(_Limit):
    label: str  # for messages: "step 3 (copy sequence.py)"
    why: str


class CopiedFile(TypedDict):
    path: str
    sha: str
    mode: int | None  # None keeps an existing file's mode, and gives a new one 0644


class CopyStep(_Step):
    """A `copy` or a rendered `template`."""

    kind: Literal["copy"]
    files: list[CopiedFile]


class Alternative(TypedDict):
    find: str
    replace: str


class EditStep(_Step):
    kind: Literal["edit"]
    path: str
    alternatives: list[Alternative]


class AppendStep(_Step):
    kind: Literal["append"]
    path: str
    sha: str


class DeleteStep(_Step):
    kind: Literal["delete"]
    path: str  # a file or a folder


class DiffStep(_Step):
    kind: Literal["diff"]
    sha: str  # of the parsed diff, with its options, as JSON


class _Call(TypedDict, total=False):
    args: list[str]
    env: dict[str, str]


class ScriptStep(_Step, _Call):
    """A `script` or a `shell`."""

    kind: Literal["script", "shell"]
    main: str  # a key of `files`
    files: dict[str, str]  # the script and what it needs: relative path to SHA-256
    packages: list[str]  # packages that it changes, beyond vllm and those that the pack pins
    interpreter: list[str]  # empty for the service's Python
    executables: list[str]  # keys of `files`
    links: dict[str, str]  # among `files`: relative path to where it leads
    at: str  # where it expects `files`, or ""
    fail_on: list[str] | None  # None for the usual words
    accept: list[str]
    pinned: list[str] | None  # the packages in which its changes need pins; None for all


class WheelStep(_Step):
    kind: Literal["wheel"]
    filename: str
    sha: str


Step = Union[CopyStep, EditStep, AppendStep, DeleteStep, DiffStep, ScriptStep, WheelStep]


class Pack(TypedDict):
    name: str
    commit: str | None  # the payload's git commit, ending in "-dirty" if a source differs from it
    packages: dict[str, str]  # requires.packages: import name to version specifier
    platforms: list[str]  # requires.platform; empty for any
    pins: dict[str, list[str]]  # target path to the accepted originals
    steps: list[Step]
    kernels: list[Any]  # see kernels/spec.py
    imports: list[str]
    env: dict[str, str]
    checks: list[dict[str, Any]]
    forbid_log: list[str]
    require_log: list[str]
    blobs: list[str]  # SHA-256 of every source that the steps name


def stated(step: Step) -> dict[str, Any]:
    """What digests are made of. One that changed would run a script again, whose other bytes could mean a restart."""
    return {name: value for name, value in step.items() if not (step["kind"] == "script" and name in _SET_BY_SHELL)}


def digest(pack: Pack) -> str:
    """Of its content, whichever commit that comes from."""
    return digests.of_value({**pack, "commit": None, "steps": list(map(stated, pack["steps"]))})
