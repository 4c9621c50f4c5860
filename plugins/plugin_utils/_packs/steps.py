"""A manifest's `steps`, as the node wants them. A new kind is a `StepKind`, and its line in `Entry`."""

from __future__ import annotations

import json
import posixpath
from typing import Iterable, cast

from ...module_utils._base.errors import FleetError
from ...module_utils._files.spec import Step
from .._inputs import limits
from .._inputs.fields import Fields
from . import copies, scripts
from .keys import Body, Count, Key, Packages, Record, Records, Render, Schema, StepKind, Target, Text, Texts, Verbatim
from .sources import OWN_PREFIX, Sources

_PATH = Target("The file, starting with its package's name: vllm/sequence.py.", required=True)


class _Pair(Record):
    find = Text("The text to replace. It must occur exactly once.", required=True)
    replace = Verbatim("What takes its place.", required=True)


class _Absent(Key[None]):
    """A key of a step's other form, named so that a misspelling of it gets the right advice."""

    def read(self, fields: Fields) -> None:
        return None

    def shape(self) -> Schema:
        return {"type": []}


class _EditOnce(StepKind):
    path = _PATH
    find, replace = _Pair.keys["find"], _Pair.keys["replace"]
    alternatives = _Absent("Several pairs of find and replace, in place of this one.")

    def body(self, sources: Sources, render: Render) -> Body:
        return _edit([self], self)


class _EditOneOf(StepKind):
    path = _PATH
    alternatives = Records(_Pair, "alternative", "Pairs of which exactly one must match the file.", required=True)

    def body(self, sources: Sources, render: Render) -> Body:
        pairs = list(self.alternatives)
        if self.fields.raw["alternatives"] == []:
            self.fields.problem("'alternatives' is empty. Give at least one pair of find and replace.")
        return _edit(pairs, self)


def _edit(pairs: Iterable[_Pair | _EditOnce], step: _EditOnce | _EditOneOf) -> Body:
    alternatives = [{"find": pair.find, "replace": pair.replace or ""} for pair in pairs]
    return {"path": step.path, "alternatives": alternatives}


class _Append(StepKind):
    path = _PATH
    content = Text("The text to append.", exclusive=True)
    src = Text("A file with the text to append.", exclusive=True)

    def body(self, sources: Sources, render: Render) -> Body:
        path, origin = self.path, self.chosen()
        if origin == "src" and (src := self.src):
            file = sources.locate(src)
            limits.check_size(str(file), file.stat().st_size, limits.APPENDED_BYTES, limits.USE_COPY)
            return {"path": path, "sha": sources.file(src).sha}
        content = self.content if origin == "content" else ""
        return {"path": path, "sha": sources.blobs.add_bytes(content.encode())}


class _Delete(StepKind):
    path = Target("The file or folder, starting with its package's name.", required=True)

    def body(self, sources: Sources, render: Render) -> Body:
        return {"path": self.path}


class _Diff(StepKind):
    src = Text("The output of git diff, git format-patch or diff -u.", required=True)
    exclude = Texts("Patterns of paths in the diff to leave out, such as tests/*.")
    strip = Count("How many leading folders to take off each path. Default: found from the node's files.")
    directory = Target("The folder that its paths start in, such as vllm. Default: the one that has its files.")

    def body(self, sources: Sources, render: Render) -> Body:
        from . import diff_files  # most packs have no diff, and each host's worker pays for an import

        src, exclude, strip, directory = self.src, self.exclude, self.strip, self.directory
        document = diff_files.document(sources.locate(src), exclude, strip, directory) if src else None
        return {"sha": sources.blobs.add_bytes(json.dumps(document, sort_keys=True).encode())}


class _Wheel(StepKind):
    src = Text("The wheel under its published name, or a glob with one match.", required=True)

    def body(self, sources: Sources, render: Render) -> Body:
        from packaging.utils import parse_wheel_filename

        if not (src := self.src):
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


class _Kind(Key[object]):
    """`forms` maps a key to the form that a step takes when it has that key."""

    def __init__(self, usual: type[StepKind], description: str, **forms: type[StepKind]) -> None:
        super().__init__(description, exclusive=True)
        self.usual = usual
        self.forms = forms

    def read(self, fields: Fields) -> object:
        return fields.raw[self.name]

    def form(self, body: Fields) -> StepKind:
        return next((form for key, form in self.forms.items() if key in body), self.usual)(body)

    def shape(self) -> Schema:
        schemas = [form.schema() for form in (self.usual, *self.forms.values())]
        if not self.forms:
            return schemas[0]
        return {"type": "object", "anyOf": [*schemas, {"type": "null"}]}


class Entry(Record):
    copy = _Kind(copies.Copy, "Writes files into a package, with their bytes unchanged.")
    template = _Kind(copies.Template, "Renders a Jinja template with the host's variables.")
    edit = _Kind(_EditOnce, "Replaces one text in an existing file.", alternatives=_EditOneOf)
    append = _Kind(_Append, "Appends to an existing file, on a new line.")
    delete = _Kind(_Delete, "Deletes an existing file or folder.")
    diff = _Kind(_Diff, "Applies a unified diff.")
    script = _Kind(scripts.Script, "Runs a Python patch script in isolation, and takes what it changed.")
    shell = _Kind(scripts.Shell, "Runs a shell script in isolation, and takes what it changed.")
    wheel = _Kind(_Wheel, "Replaces one distribution, offline and without its dependencies.")
    when = Packages('The versions that the step is for: {vllm: ">=0.34,<0.36"}. On others it is passed over.')
    why = Text("Why the step exists, and when it can go. Shown when it fails.")


def read(entries: Iterable[Entry], where: str, sources: Sources, render: Render) -> list[Step]:
    steps = []
    for number, entry in enumerate(entries, 1):
        why, when, name = entry.why.strip(), entry.when, entry.chosen()
        if name:
            kind, value, problems = cast(_Kind, Entry.keys[name]), getattr(entry, name), entry.fields.problems
            label = f"step {number} ({_subject(name, value)})"
            fields = Fields(value, f"{where}, {label}", problems)
            known = len(problems)
            with fields.guard():
                body = kind.form(fields).body(sources, render)
                limit = {"when": when} if when else {}
                steps.append(cast(Step, {"kind": name, "label": label, "why": why, **limit, **body}))
            if why and len(problems) > known:
                problems[-1] += f"\nWhy this step exists: {why}"
    return steps


def blobs(steps: list[Step]) -> list[str]:
    found: set[str] = set()
    for step in steps:
        if step["kind"] == "copy":
            found.update(file["sha"] for file in step["files"])
        elif step["kind"] == "script" or step["kind"] == "shell":
            found.update(step["files"].values())
        elif step["kind"] != "edit" and step["kind"] != "delete":
            found.add(step["sha"])
    return sorted(found)


def _subject(kind: str, body: object) -> str:
    names = [body.get(key) for key in ("path", "src", "checksums", "dest")] if isinstance(body, dict) else []
    return next((f"{kind} {name.removeprefix(OWN_PREFIX)}" for name in names if isinstance(name, str) and name), kind)
