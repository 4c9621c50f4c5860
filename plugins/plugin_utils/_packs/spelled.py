"""What a shell script, or code that it runs or installs, names in the payload and `needs` lacks.

`[ -d ../new ] && ...` would say nothing about it, and neither would a hook that catches ImportError.
"""

from __future__ import annotations

import os
import posixpath
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Iterator

from ...module_utils._base.errors import FleetError
from ...module_utils._store import entries
from .._inputs import limits
from .sources import SKIPPED, Source, Sources

_TOP = "\0"  # stands for the payload's folder in a text
_NAME = r"[\w.+-]*\w"
_WEIGHTS = re.compile(r"\.(safetensors|gguf)$|^pytorch_model.*\.bin$")
_PYTHON, _SHELL = (".py", ".pth"), (".sh", ".bash", ".env")
_JOINED = r"""["']\)?\s*(?:[,/]\s*["']|\+\s*["']/|\.joinpath\(["'])(?=\w)"""
_ABOVE_FILE = r"""["']\.\./|(?:\.parent\.parent|\.parents\[1\])\s*/\s*["']"""
_SCRIPT = r"\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?"
_SCRIPTS_FOLDER = rf"\$\(dirname (?:-- )?(?:\$\([\w -]+ {_SCRIPT}\)|{_SCRIPT})\)|{_SCRIPT}%/\*\}}"


def add(sources: Sources, files: list[Source], script: bytes, at: str, packages: set[str]) -> list[Source]:
    """`files`, of which the script is the first, and what they name."""
    top, main = sources.payload or sources.folder, files[0]
    known = {name for sent in (*(file.name for file in files), *sources.loose_links) for name in _with_parents(sent)}
    files, read = list(files), {main.name}
    pending = [(main.name, _code(script))]
    words: set[str] = set()

    def is_new(name: str) -> bool:
        is_known = name in known or name.startswith("..") or name == "."
        known.add(name)
        return not is_known and _is_source(top / name, top)

    for name in filter(is_new, sorted(_spelled_out(pending[0][1], main.name, at))):
        files += sources.select(name, whole=False).files
    room = limits.UNLISTED_BYTES
    while pending:
        globs: set[str] = set()
        for reader, code in pending:
            words.update(re.findall(_NAME, code), re.findall(r"\w+", code))
            if not reader.endswith(_PYTHON):
                patterns = re.findall(r"""[\s/]([\w.-]*\*[\w.*-]*\w)(?!')""", code)
                globs.update(posixpath.join(posixpath.dirname(reader), pattern) for pattern in patterns)
            for name in filter(is_new, sorted(_named(code, reader, main.name, at, packages))):
                found = _if_usable(sources, name, reader, room)
                room -= sum(file.path.stat().st_size for file in found)
                known.update(each for file in found for each in _with_parents(file.name))
                files += found
        reached = [file for file in files if file.name not in read and _is_reached(file, main, words, globs)]
        read.update(file.name for file in reached)
        pending = [(file.name, _code(file.path.read_bytes())) for file in reached]
    return files


def _with_parents(name: str) -> list[str]:
    return [name, *entries.parents(name)]


def _code(text: bytes) -> str:
    """Without comments. Nothing for a binary."""
    return "" if b"\0" in text else re.sub(r"(?m)^[ \t]*#.*", "", text.decode(errors="replace"))


def _is_reached(file: Source, main: Source, words: set[str], globs: set[str]) -> bool:
    """Code whose name or folder has come up. The rest, such as a benchmark beside the script, has no say."""
    stem, suffix = posixpath.splitext(file.name)
    folders = set(entries.parents(file.name)).difference(entries.parents(main.name))
    return (
        (suffix in _PYTHON + _SHELL or (not suffix and os.access(file.path, os.X_OK)))
        and (
            any(posixpath.basename(name) in words for name in (file.name, stem, *folders))
            or any(fnmatchcase(file.name, pattern) for pattern in globs)
        )
        and file.path.stat().st_size <= limits.APPENDED_BYTES
    )


def _spelled_out(code: str, reader: str, at: str) -> set[str]:
    own = posixpath.dirname(reader)
    named = [posixpath.join(own, name) for name in re.findall(rf"(?<![\w.])\.\.?/{_NAME}", code)]
    named += re.findall(rf"{re.escape(at.rstrip('/'))}/({_NAME})", code) if at else []
    return set(map(posixpath.normpath, named))


def _named(code: str, reader: str, main: str, at: str, packages: set[str]) -> Iterator[str]:
    """Each path's first folder that is not the reader's. A checkout's own vllm/ would shadow the installed one."""
    own, is_python = posixpath.dirname(reader), reader.endswith(_PYTHON)
    folder = re.escape(at.rstrip("/"))
    code = re.sub(rf"{folder}(?:(?<![\w./}})]{folder})|(?<=-[IL]{folder}))(?![\w.-])", _TOP, code) if at else code
    starts = () if is_python else {own, posixpath.dirname(main)}
    code = "\n".join([_python_paths(code, own), *(_shell_paths(code, own, start) for start in starts)])
    for path in re.findall(rf"{_TOP}/([\w./+-]*\w)", code):
        path = posixpath.normpath(path).lstrip("/")
        first = next((name for name in _with_parents(path)[::-1] if name not in _with_parents(own)), path)
        if first not in packages:
            yield first
        elif path != first or not is_python:
            yield path


def _python_paths(code: str, own: str) -> str:
    """With each path into the payload in one piece."""
    assigned = rf"""(?m)^[ \t]*(\w+)[^\n=]*=[^\n=]*["']{_TOP}/?["']\)*\r?$"""
    for name in set(re.findall(assigned, code)) if _TOP in code else ():
        code = re.sub(rf"\b{name}\b(?=\s*[,/+]|\.joinpath)", f'"{_TOP}"', code.replace(f"{{{name}}}", _TOP))
    code = re.sub(rf"""({_TOP}|["']\.\.)/?{_JOINED}""", r"\1/", code)
    return re.sub(_ABOVE_FILE, lambda __: f"{_TOP}/{own}/../", code) if own and "__file__" in code else code


def _shell_paths(code: str, own: str, start: str) -> str:
    """The same, for the usual ways to hold a folder in a variable. `start` is the working folder."""
    here = f"{_TOP}/{own or '.'}"
    folders, lines = {"PWD": f"{_TOP}/{start or '.'}"}, []
    code = re.sub(_SCRIPTS_FOLDER, lambda __: here, re.sub("[\"']", "", code))
    for line in code.replace("$(pwd)", "$PWD").splitlines():
        line = re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda found: folders.get(found[1] or found[2], found[0]), line)
        line = re.sub(rf"\$\(dirname ({_TOP}[^\s)]*)\)", r"\1/..", line)
        line = re.sub(r"(?<![\w./}])\.\.?(?=/|[\s;)]*(?:&&|$))", lambda found: f"{folders['PWD']}/{found[0]}", line)
        line = re.sub(rf"\$\((?:cd|realpath|readlink -f) (?:-\S+ )*({_TOP}[^\s;)]*)[^)]*\)", r"\1", line)
        folders.update(re.findall(rf"(\w+):?=(?:\$\{{\w+:?[-=])?({_TOP}[\w./+-]*)", line))
        for folder in re.findall(r"\bcd ([^\s;)]+)", line):
            folders["PWD"] = folder if folder.startswith(_TOP) else here
        lines.append(re.sub(r"(?<=\s-[def] )(?=\w)", lambda __: folders["PWD"] + "/", line))
    return "\n".join(lines)


def _if_usable(sources: Sources, name: str, reader: str, room: int) -> list[Source]:
    """That code may never run, so what it names fails no deploy."""
    path, links = (sources.payload or sources.folder) / name, dict(sources.loose_links)
    inside = [Path(folder, file) for folder, __, files in os.walk(path) for file in files] or [path]
    try:
        if sum(file.lstat().st_size for file in inside) > room:
            raise FleetError(f"Only {limits.UNLISTED_BYTES // limits.MIB} MiB are sent unlisted.")
        return sources.select(name, whole=False).files
    except FleetError as error:
        sources.loose_links = links
        sources.warnings.append(f"{reader} names {name}, which is not sent. If it is used, list it in `needs`. {error}")
        return []


def _is_source(path: Path, top: Path) -> bool:
    """A checkout may also hold a model, which the node has itself, and an empty folder for a build."""
    if not (os.path.exists(path) and path.resolve().is_relative_to(top)) or path.name in SKIPPED:
        return False
    inside = [name for walked in os.walk(path) for name in walked[2]]
    return path.is_file() or (bool(inside) and not any(map(_WEIGHTS.search, inside)))
