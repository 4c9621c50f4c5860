"""A script's payload, for files of its making that name it: the release has a copy, and they name that instead.

The copy is a view. So it is there for the rehearsal, belongs to one release, and the node's own checkout is left alone.
"""

from __future__ import annotations

import os
import re
from typing import Any, Iterable, Mapping, cast

from .._base import digests, paths
from .._probe import distributions
from .._store import entries
from .._store.records import Managed, ViewedRecord
from .._store.releases import ID_LENGTH
from . import views
from .sandbox.job import LARGE, PRIVATE
from .spec import ScriptStep
from .tree import Tree

Files = Mapping[str, Any]  # each path with its hash and mode, or None
# Between two parts of a path in Python. After a comma, an absolute path is another item of a list.
_JOIN = r"""\)?\s*(?:,\s*(?!["']/)|[/+]\s*|\.joinpath\()"""
_CONSTANT = re.compile(rb"""(?m)^([A-Z_]+) = ((?:pathlib\.)?Path\()?["'](/[\w./-]+)["']\)?\r?$""")
_COMMENT = re.compile(rb"(?m)^\s*#.*")


def _mentions(step: ScriptStep, names: Iterable[str]) -> re.Pattern[bytes]:
    """The payload's folder: by itself, or before one of `names`. What else lies there is the node's, like a model."""
    at = step["at"]
    folders = {os.path.normpath(at), os.path.realpath(at)} if at else {PRIVATE + "/source"}
    # The text comes before the look back, so that a search skips to it.
    folder = "|".join(rf"{each}(?:(?<![\w./~}})-]{each})|(?<=-[IL]{each}))" for each in sorted(map(re.escape, folders)))
    name = "|".join(sorted(map(re.escape, names)))
    ours = rf"(?:{name})(?![\w-]|\.\w)"
    bare = rf"""(?!/?["']{_JOIN}["']/?(?!{ours}|\w+["']:)\w)/?(?:["':]|\r?$)"""
    return re.compile(os.fsencode(rf"(?:{folder})(?=/{ours}|{bare})"), re.MULTILINE)


def _inlined(code: bytes, mentions: re.Pattern[bytes]) -> bytes:
    """With `TOP = "/workspace"` written out where a name is joined to it, since each may lead to another place."""
    for name, maker, folder in _CONSTANT.findall(code):
        if mentions.fullmatch(folder.rstrip(b"/")) and len(re.findall(rb"\b%s *=" % name, code)) == 1:
            whole = maker + rb"\2" + folder + rb"\2" + b")" * bool(maker)
            code = re.sub(rb"""(?<![\w.])%s(?=(%s)(["'])/?\w)""" % (name, _JOIN.encode()), whole, code)
            code = re.sub(rb"""(?<=\bf["'])\{%s\}(?=/\w)""" % name, folder.rstrip(b"/"), code)
    return code


def _text(sha: str, tree: Tree) -> bytes:
    """Nothing for a binary, in which a path cannot grow."""
    content = tree.blobs.read(sha) if os.path.getsize(tree.blobs.path(sha)) <= LARGE else b""
    return b"" if b"\0" in content else content


def _naming(mentions: re.Pattern[bytes], files: Files, tree: Tree) -> list[str]:
    """pip notes where a wheel came from, and never looks there again."""
    code = (path for path, file in files.items() if file and not path.split("/")[0].endswith(distributions.SUFFIXES))
    texts = ((path, _text(files[path][0], tree)) for path in code)
    return [path for path, text in texts if mentions.search(text)]


def given_names(step: ScriptStep) -> set[str]:
    return {name.split("/")[0] for name in step["files"]}


def is_named(step: ScriptStep, names: Iterable[str], written: Files, tree: Tree) -> bool:
    """Whether the server may look for the payload."""
    mentions = _mentions(step, names)
    found = (path for path in _naming(mentions, written, tree) if tuple(written[path]) != tree.get(path))
    return any(mentions.search(_COMMENT.sub(b"", _text(written[path][0], tree))) for path in found)


def survey(step: ScriptStep, written: Files, payload: Files, tree: Tree) -> dict[str, Any]:
    """What a script's result keeps of its payload. The script itself and prose stay behind, and so restart nothing."""
    files = {
        name: file for name, file in payload.items() if name != step["main"] and not name.endswith((".md", ".rst"))
    }
    names = sorted({_own_top(step, name, tree) for name in payload})
    mentions = _mentions(step, names)
    naming = {"written": _naming(mentions, written, tree), "files": _naming(mentions, files, tree)}
    return {"files": files, "names": names, "naming": naming}


def _own_top(step: ScriptStep, name: str, tree: Tree) -> str:
    """The first part of its path. A folder such as models/ may hold both the node's model and a file of the payload."""
    at, model = step["at"], tree.survey.model
    above = sorted(filter(None, entries.parents(name)))
    return next((each for each in above if not (model and paths.is_within(model, os.path.join(at, each)))), name)


def top_of(pack: str) -> str:
    return views.PAYLOAD + pack


def take(step: ScriptStep, pack: str, found: Mapping[str, Any], written: Files, tree: Tree) -> Files:
    """Adds the copy to the tree. Returns the written files that name the payload, as they name the copy."""
    mentions = _mentions(step, found["names"])
    digest = digests.of_value([pack, found["files"], os.fsdecode(mentions.pattern)])[:ID_LENGTH]
    view = tree.survey.store.path(views.FOLDER, digest, "packages", top_of(pack))

    def moved(files: Files, naming: list[str]) -> Files:
        codes = {path: _inlined(tree.blobs.read(files[path][0]), mentions) for path in naming}
        texts = {path: mentions.sub(lambda __: os.fsencode(view), code) for path, code in codes.items()}
        return {path: (tree.blobs.add_bytes(text), files[path][1]) for path, text in texts.items()}

    base = tree.base(top_of(pack))
    uid, gid = base.owner_for_new()
    files = {
        paths.relative(name): Managed(original=None, current={"sha": sha, "mode": mode, "uid": uid, "gid": gid})
        for name, (sha, mode) in {**found["files"], **moved(found["files"], found["naming"]["files"])}.items()
    }
    tree.carried[view] = cast(ViewedRecord, {**base.record, "files": files, "view": view})
    return moved(written, found["naming"]["written"])
