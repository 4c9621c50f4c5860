"""One pack's folder, read and validated."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ...module_utils._base import paths
from ...module_utils._base.errors import FleetError
from ...module_utils._patch.spec import Pack, Step
from . import checksums, steps, yaml_file
from .fields import Fields, describe
from .sources import Sources

FORMAT = 1
MANIFEST = "pack.yml"
PINS = "pins.sha256"
PLATFORMS = ("corex", "nvidia", "cpu")

_KEYS = (
    *("format", "name", "description", "requires", "conflicts"),
    *("steps", "kernels", "imports", "env", "forbid_log", "checks"),
)
_MODULE = re.compile(r"([\w/]+?)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so)")
_NAME = re.compile(r"\w[\w.+-]*")


class Manifest(NamedTuple):
    pack: Pack
    folder: Path
    requires: list[str]  # packs
    conflicts: list[str]


def read(sources: Sources, render: Callable[[str], str], problems: list[str]) -> Manifest:
    """Adds to `problems`, and raises what makes further reading pointless."""
    fields = _open(sources.folder, problems)
    fields.allow(*_KEYS)
    fields.text("description")
    name = fields.text("name", required=True)
    if name and not _NAME.fullmatch(name):
        fields.problem(f"{name!r} cannot be a pack's name. Use letters, digits and _ . + -")
    requires = fields.child("requires")
    requires.allow("packages", "packs", "platform", "payload")
    pack: Pack = {
        "name": name,
        "commit": None,
        "packages": _packages(requires.child("packages")),
        "platforms": requires.texts("platform", choices=PLATFORMS),
        "pins": _pins(sources.folder / PINS, problems),
        "steps": [],
        "kernels": [],
        "imports": [],
        "env": fields.environment("env"),
        "checks": _checks(fields),
        "forbid_log": fields.texts("forbid_log"),
        "blobs": [],
    }
    wanted = requires.text("payload").strip()
    if wanted and not sources.payload:
        fields.problem(
            f"this pack needs a payload, and got none: {wanted.rstrip('.')}. "
            f"List it as {{name or path: {name}, payload: /path/to/folder}}."
        )
    else:
        known = len(problems)
        pack["steps"] = steps.read(fields, sources, render)
        pack["imports"] = _imports(fields, pack["steps"], complete=len(problems) == known)
        pack["blobs"] = steps.blobs(pack["steps"])
        if "kernels" in fields:
            from . import kernels

            with fields.guard():
                pack["kernels"] = kernels.read(fields.children("kernels", "kernel"), sources)
    return Manifest(pack, sources.folder, requires.texts("packs"), fields.texts("conflicts"))


def _open(folder: Path, problems: list[str]) -> Fields:
    file = folder / MANIFEST
    if not file.exists():
        return Fields(_of_diffs(folder), str(folder), problems)
    found: list[str] = []
    value = yaml_file.read(file, found)
    if not isinstance(value, dict):
        raise FleetError(f"{file} must be a mapping with format, name and steps; found {describe(value)}.")
    version = value.get("format")
    if str(version).isascii() and str(version).isdigit() and int(str(version)[:9]) > FORMAT:
        raise FleetError(
            f"{file} has format {version}, and this version of fleetops.vllm reads format {FORMAT}. "
            "Upgrade the collection."
        )
    problems.extend(found)
    fields = Fields(value, str(file), problems)
    if str(version) != str(FORMAT):
        fields.problem(f"'format' must be {FORMAT}, found {describe(version)}. Start the file with `format: {FORMAT}`.")
    return fields


def _of_diffs(folder: Path) -> dict[str, Any]:
    """The manifest that a folder of diffs implies."""
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("."))
    for name in names:
        if name.lower().startswith(("pack.yml", "pack.yaml")):
            raise FleetError(f"{folder} has {name}, and no readable {MANIFEST}. Rename or repair it.")
    diffs = [name for name in names if name.endswith((".patch", ".diff"))]
    if not diffs:
        raise FleetError(f"{folder} is no pack: it has no {MANIFEST}, and no .patch or .diff file. Check the path.")
    others = [name for name in names if name not in (*diffs, PINS) and not name.lower().startswith("readme")]
    if others:
        raise FleetError(
            f"{folder} has no {MANIFEST}, so only its diffs would be applied, and not {', '.join(others[:10])}. "
            f"Write a {MANIFEST}, or move those away."
        )
    return {
        "name": re.sub(r"[^\w.+-]|^\W", "_", folder.name),
        "steps": [{"diff": {"src": f"pack:{name}"}} for name in diffs],
    }


def _pins(file: Path, problems: list[str]) -> dict[str, list[str]]:
    try:
        return checksums.read(file, paths.target) if file.exists() or file.is_symlink() else {}
    except FleetError as error:
        problems.extend(error.problems)
        return {}


def _packages(fields: Fields) -> dict[str, str]:
    if not fields.raw:
        return {}
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    packages = {}
    for name, value in fields.raw.items():
        if not name.isidentifier():
            fields.problem(f"{name!r} is no import name. Name the package as `import` does, without dots.")
        try:
            packages[name] = "" if value is None else str(SpecifierSet(str(value)))
        except InvalidSpecifier:
            fields.problem(f'{name} has {describe(value)}, which is no version specifier. Write "==0.6.3" or ">=1,<2".')
    return packages


def _imports(fields: Fields, found: list[Step], complete: bool) -> list[str]:
    """An entry with a slash is a glob over the targets that this pack copies, and stands for those modules."""
    copied = sorted(file["path"] for step in found if step["kind"] == "copy" for file in step["files"])
    names = []
    for name in fields.texts("imports"):
        if "/" in name:
            matching = (path for path in copied if fnmatchcase(path, name) and path.count("/") == name.count("/"))
            modules = [match[1].replace("/", ".") for match in map(_MODULE.fullmatch, matching) if match]
            if not modules and complete:
                fields.problem(f"{name!r} in 'imports' matches no module that this pack copies. Correct or remove it.")
            names.extend(modules)
        elif all(part.isidentifier() for part in name.split(".")):
            names.append(name)
        else:
            fields.problem(f"{name!r} in 'imports' is no module name. Write it like vllm.utils, or vllm/*.so.")
    return list(dict.fromkeys(names))


def _checks(fields: Fields) -> list[dict[str, Any]]:
    listed = fields.get("checks", list) or []
    if listed:
        from .._health import checks

        for number, check in enumerate(listed, 1):
            fields.problems.extend(checks.validate(check, f"{fields.where}, check {number}"))
    return listed
