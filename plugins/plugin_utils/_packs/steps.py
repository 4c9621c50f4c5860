"""A manifest's `steps`, as the node wants them."""

from __future__ import annotations

import json
import posixpath
from typing import Any, Callable, cast

from ...module_utils._base.errors import FleetError
from ...module_utils._patch.spec import Alternative, Step
from . import copies
from .fields import Fields
from .sources import OWN_PREFIX, Sources

KINDS = ("copy", "template", "edit", "append", "delete", "diff", "script", "wheel")

Body = dict[str, Any]  # a step's own keys


def read(manifest: Fields, sources: Sources, render: Callable[[str], str]) -> list[Step]:
    readers: dict[str, Callable[[Fields, Sources], Body]] = {
        "copy": lambda fields, sources: {"files": copies.copy(fields, sources)},
        "template": lambda fields, sources: {"kind": "copy", "files": copies.template(fields, sources, render)},
        "edit": _edit,
        "append": _append,
        "delete": _delete,
        "diff": _diff,
        "script": _script,
        "wheel": _wheel,
    }
    steps = []
    for number, step in enumerate(manifest.children("steps", "step"), 1):
        step.allow(*KINDS, "why")
        why, kind = step.text("why").strip(), step.one_of(*KINDS)
        if kind:
            label = f"step {number} ({_subject(kind, step.raw[kind])})"
            fields = Fields(step.raw[kind], f"{manifest.where}, {label}", manifest.problems)
            known = len(fields.problems)
            with fields.guard():
                steps.append(cast(Step, {"kind": kind, "label": label, "why": why, **readers[kind](fields, sources)}))
            if why and len(fields.problems) > known:
                fields.problems[-1] += f"\nWhy this step exists: {why}"
    return steps


def blobs(steps: list[Step]) -> list[str]:
    found: set[str] = set()
    for step in steps:
        if step["kind"] == "copy":
            found.update(file["sha"] for file in step["files"])
        elif step["kind"] == "script":
            found.update(step["files"].values())
        elif step["kind"] != "edit" and step["kind"] != "delete":
            found.add(step["sha"])
    return sorted(found)


def _subject(kind: str, body: object) -> str:
    names = [body.get(key) for key in ("path", "src", "checksums", "dest")] if isinstance(body, dict) else []
    return next((f"{kind} {name.removeprefix(OWN_PREFIX)}" for name in names if isinstance(name, str) and name), kind)


def _edit(fields: Fields, __: Sources) -> Body:
    if "alternatives" in fields:
        fields.allow("path", "alternatives")
        options = fields.children("alternatives", "alternative")
        if fields.raw["alternatives"] == []:
            fields.problem("'alternatives' is empty. Give at least one pair of find and replace.")
        for option in options:
            option.allow("find", "replace")
    else:
        fields.allow("path", "find", "replace", "alternatives")
        options = [fields]
    alternatives: list[Alternative] = [
        {"find": option.text("find", required=True), "replace": option.get("replace", str, required=True) or ""}
        for option in options
    ]
    return {"path": fields.target("path"), "alternatives": alternatives}


def _append(fields: Fields, sources: Sources) -> Body:
    fields.allow("path", "content", "src")
    path, origin = fields.target("path"), fields.one_of("content", "src")
    value = fields.text(origin, required=True) if origin else ""
    sha = sources.file(value).sha if value and origin == "src" else sources.blobs.add_bytes(value.encode())
    return {"path": path, "sha": sha}


def _delete(fields: Fields, __: Sources) -> Body:
    fields.allow("path")
    return {"path": fields.target("path")}


def _diff(fields: Fields, sources: Sources) -> Body:
    from . import diff_files  # most packs have no diff, and each host's worker pays for an import

    fields.allow("src", "exclude", "strip")
    src, exclude, strip = fields.text("src", required=True), fields.texts("exclude"), fields.get("strip", int)
    if strip is not None and strip < 0:
        fields.problem(f"'strip' must be 0 or more, found {strip}.")
    document = diff_files.document(sources.locate(src), exclude, strip) if src else None
    return {"sha": sources.blobs.add_bytes(json.dumps(document, sort_keys=True).encode())}


def _script(fields: Fields, sources: Sources) -> Body:
    fields.allow("src", "needs", "packages")
    src, needs, packages = fields.text("src", required=True), fields.texts("needs"), fields.texts("packages")
    for package in packages:
        if not package.isidentifier():
            fields.problem(f"{package!r} in 'packages' is no import name. Name it as `import` does, without dots.")
    main = sources.file(src) if src else None
    files = {main.name: main.sha} if main else {}
    for need in needs:
        with fields.guard():
            places = [need]
            if not need.startswith((OWN_PREFIX, "/")):
                own = OWN_PREFIX if src.startswith(OWN_PREFIX) else ""
                beside = own + posixpath.join(posixpath.dirname(main.name) if main else "", need)
                places = [place for place in (need, beside) if sources.exists(place)] or places
            files.update({file.name: file.sha for place in places for file in sources.select(place).files})
    return {"main": main.name if main else "", "files": files, "packages": packages}


def _wheel(fields: Fields, sources: Sources) -> Body:
    from packaging.utils import parse_wheel_filename

    fields.allow("src")
    src = fields.text("src", required=True)
    if not src:
        return {"filename": "", "sha": ""}
    wheel = sources.file(src)
    filename = posixpath.basename(wheel.name)
    try:
        parse_wheel_filename(filename)
    except ValueError as error:
        raise FleetError(
            f"{filename} is not named like a wheel (name-version-python-abi-platform.whl). Keep its original name."
        ) from error
    return {"filename": filename, "sha": wheel.sha}
