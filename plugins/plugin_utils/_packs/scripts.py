"""The script and shell steps of a manifest."""

from __future__ import annotations

import codecs
import os
import posixpath
import re
from pathlib import Path

from ...module_utils._base.errors import FleetError
from ...module_utils._store import entries
from .._inputs import limits
from .._inputs.fields import Fields, describe
from . import spelled
from .keys import IDENTIFIER, Body, Environment, Key, Render, Schema, Spelling, StepKind, Text, Texts
from .sources import OWN_PREFIX, Source, Sources

_IMPORT_NAME = Spelling(
    str.isidentifier, IDENTIFIER, "{text!r} in {key!r} is no import name. Name it as `import` does, without dots."
)
_FOLDER = Spelling(
    lambda text: text.startswith("/") and posixpath.normpath(text).strip("/") and "\0" not in text,
    "/.+",
    "{key!r} is {text!r}. Give the absolute path of a folder, such as /workspace.",
)
# A `script` is a `shell` that the service's Python runs, in any folder, whatever it prints.
_PLAIN: Body = {
    "interpreter": [],
    "executables": [],
    "links": {},
    "at": "",
    "fail_on": [],
    "accept": [],
    "pinned": None,
}


class _Words(Key[list[str]]):
    """A program's arguments. A whole number stands for its digits, and a word may be empty."""

    def read(self, fields: Fields) -> list[str]:
        words = fields.get(self.name, list) or []
        for word in words:
            if isinstance(word, bool) or not isinstance(word, (str, int)) or "\0" in str(word):
                fields.problem(f"{describe(word)} in {self.name!r} is no argument. Put it in quotes.")
        return list(map(str, words))

    def shape(self) -> Schema:
        return {"type": "array", "items": {"type": ["string", "integer"]}}


class Script(StepKind):
    src = Text("The script.", required=True)
    needs = Texts("Further files, folders or globs that it reads, relative to the top or to the script.")
    packages = Texts("Packages that it changes, beyond vllm and those pinned or required.", spelling=_IMPORT_NAME)
    args = _Words("Its arguments, as a list.")
    env = Environment("Variables for it.")

    def body(self, sources: Sources, render: Render) -> Body:
        return self._body(self._files(sources, self.needs, whole=True))

    def _files(self, sources: Sources, needs: list[str], whole: bool) -> list[Source]:
        """The script comes first."""
        src = self.src
        files = [sources.file(src)] if src else []
        own = OWN_PREFIX if src.startswith(OWN_PREFIX) else ""
        for need in needs if files else ():
            with self.fields.guard():
                places = [need]
                if not need.startswith((OWN_PREFIX, "/")):
                    beside = own + posixpath.join(posixpath.dirname(files[0].name), need)
                    places = [place for place in (need, beside) if sources.exists(place)] or places
                files += [file for place in places for file in sources.select(place, whole).files]
        return files

    def _body(self, files: list[Source]) -> Body:
        call = {name: value for name, value in (("args", self.args), ("env", self.env)) if value}
        shas = {file.name: file.sha for file in files}
        return {"main": files[0].name if files else "", "files": shas, "packages": self.packages, **call, **_PLAIN}


class Shell(Script):
    needs_if_present = Texts("Like `needs`, for what only some revisions of the payload have.")
    at = Text("The absolute path at which it expects the payload, such as /workspace.", spelling=_FOLDER)
    fail_on = Texts("Printed texts that fail the step; [] for none. Default: words such as warning and error.")
    accept = Texts("Printed lines, or parts of them, that are known and harmless.")
    pinned = Texts("The packages in which its changes need pins. Default: all.", spelling=_IMPORT_NAME)

    def body(self, sources: Sources, render: Render) -> Body:
        top, at = sources.payload or sources.folder, self.at
        needs = self.needs + sources.for_shell.get("needs", [])
        for need in self.needs_if_present:
            with self.fields.guard():
                needs += filter(sources.exists, [need])
        sources.loose_links.clear()
        files, interpreter = self._files(sources, needs, whole=False), []
        text = _text(files[0]) if files else b""
        with self.fields.guard():
            files = files and spelled.add(sources, files, text, at, {"vllm", *self.packages})
        links = _links(files, top)
        files = [file for file in files if _is_direct(file.name, links)]
        links.update((name, leads) for name, leads in sources.loose_links.items() if _is_direct(name, links))
        body = self._body(files)
        if files:
            body["files"][files[0].name] = sources.blobs.add_bytes(text)
            shebang = re.match(rb"#![ \t]*(\S+)[ \t]*(.*)", text)
            interpreter = [os.fsdecode(word.strip()) for word in shebang.groups() if word] if shebang else ["bash"]
        return {
            **body,
            "interpreter": interpreter,
            "executables": sorted({file.name for file in files if os.access(file.path, os.X_OK)}),
            "links": links,
            "at": at,
            "fail_on": self.fail_on if "fail_on" in self.fields else None,
            "accept": self.accept + sources.for_shell.get("accept", []),
            "pinned": self.pinned if "pinned" in self.fields else None,
        }


def _is_direct(name: str, links: dict[str, str]) -> bool:
    return links.keys().isdisjoint([name, *entries.parents(name)])


def _links(files: list[Source], top: Path) -> dict[str, str]:
    """The links that stay links, since the script gets what they lead to. It may build in one, and read the other."""
    names, links, copied = {file.name for file in files}, {}, set()
    for file in (file for file in files if top / file.name != file.path == (top / file.name).resolve()):
        link = next(name for name in [file.name, *entries.parents(file.name)][::-1] if (top / name).is_symlink())
        leads = (top / link).resolve().relative_to(top).as_posix()
        links[link] = posixpath.relpath(f"/{leads}", f"/{posixpath.dirname(link)}")
        if file is files[0] or leads + file.name[len(link) :] not in names:
            copied.add(link)
    return {link: leads for link, leads in links.items() if link not in copied}


def _text(script: Source) -> bytes:
    """As a shell can run it, whichever editor has saved it."""
    limits.check_size(str(script.path), script.path.stat().st_size, limits.APPENDED_BYTES)
    text = script.path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"\0" in text[:200]:
        raise FleetError(f"{script.path} is a binary, or saved as UTF-16. Give a shell script in UTF-8.")
    return text.replace(b"\r\n", b"\n") if text.partition(b"\n")[0].endswith(b"\r") else text
