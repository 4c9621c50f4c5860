"""One pack's folder, read and validated."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from ...module_utils._base import digests, paths
from ...module_utils._base.errors import FleetError
from ...module_utils._files import plan
from ...module_utils._files.spec import Pack, Step
from .._inputs import limits, text, yaml_file
from .._inputs.fields import Fields, describe
from . import checks, checksums, steps
from .keys import is_dotted
from .manifest_keys import FORMAT, Follows, Top
from .sources import Sources
from .step_kind import Render

MANIFEST = "pack.yml"
PINS = "pins.sha256"


class Manifest(NamedTuple):
    pack: Pack
    folder: Path
    requires: list[str]  # packs
    conflicts: list[str]
    includes: list[str]


def read(sources: Sources, render: Render, problems: list[str]) -> Manifest:
    """Adds to `problems`, and raises what makes further reading pointless."""
    top = Top(_open(sources.folder, problems))
    fields, __, name, requires = top.fields, top.description, top.name, top.requires
    pack: Pack = {
        "name": name,
        "commit": None,
        "packages": requires.packages,
        "platforms": requires.platform,
        "pins": _pins(sources.folder / PINS, problems),
        "steps": [],
        "kernels": [],
        "imports": [],
        "env": top.env,
        "checks": top.checks,
        "forbid_log": top.forbid_log,
        "require_log": top.require_log,
        "blobs": [],
    }
    wanted = requires.payload.strip()
    if wanted and not sources.payload:
        fields.problem(
            f"this pack needs a payload, and got none: {wanted.rstrip('.')}. "
            f"List it as {{name or path: {name}, payload: /path/to/folder}}."
        )
    else:
        known = len(problems)
        pack["steps"] = steps.read(top.steps, fields.where, sources, render)
        pack["imports"] = _imports(top, pack["steps"], complete=len(problems) == known)
        pack["blobs"] = steps.blobs(pack["steps"])
        for number, check in enumerate(pack["checks"] if not problems else []):
            with fields.guard():
                pack["checks"][number] = checks.attach(check, sources)
        if "follows" in fields:
            with fields.guard():
                _check_script(top.follows, name, sources)
        if "kernels" in fields:
            from . import kernels

            with fields.guard():
                pack["kernels"] = kernels.read(top.kernels, sources)
    return Manifest(pack, sources.folder, requires.packs, top.conflicts, top.includes)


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
    Top.keys["format"].read(fields)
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


def _imports(top: Top, found: list[Step], complete: bool) -> list[str]:
    """Globs are resolved here, unless only the node can know what the pack writes."""
    fields, entries = top.fields, top.imports
    for entry in entries:
        if "/" not in entry and not is_dotted(entry.removeprefix("!")):
            fields.problem(f"{entry!r} in 'imports' is no module name. Write it like vllm.utils, or vllm/*.so.")
    if any(step["kind"] == "shell" for step in found):
        return entries
    copied = [file["path"] for step in found if step["kind"] == "copy" for file in step["files"]]
    names, unmatched = plan.expand_imports(entries, copied)
    for entry in unmatched if complete else ():
        fields.problem(f"{entry!r} in 'imports' matches no module that this pack copies. Correct or remove it.")
    return names


def _check_script(follows: Follows, name: str, sources: Sources) -> None:
    """A pack that spells out what a script does cannot know of that script's later changes."""
    src, known, instead = follows.src, follows.sha256, follows.instead
    if src and sources.exists(src):
        script = sources.locate(src)
        lines = (line.rstrip() for line in text.read(script, limits.APPENDED_BYTES).splitlines())
        if digests.of_bytes("".join(f"{line}\n" for line in lines if line).encode()) not in known:
            raise FleetError(
                f"{script} is not the script that the pack {name} follows, so what it has gained would be missing. "
                f"List the pack {instead} in its place, which runs the script itself."
            )
