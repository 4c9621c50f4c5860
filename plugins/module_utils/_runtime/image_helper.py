"""Runs in an image, under its Python: observes it as a node is observed, and copies from it to the node.

The copy begins as an outline: each site folder's files and metadata, and an empty folder for each package.
"""

from __future__ import annotations

import json
import os
import pwd
import shutil
import sys
import tempfile
from typing import Any, Iterable, Mapping

from .._base import children, paths
from .._base.errors import MAKE_ROOM, FleetError
from .._base.module import explain
from .._probe import compilers, distributions, node, platforms
from .._probe.installs import Installs

SPARE = 256 << 20  # what a copy leaves to the server that is running
# The variables that decide what is found in an image. Where it sets them itself, they are its defaults.
SEARCH = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_HOME", "COREX_HOME", "ROCM_PATH", "CC", "CXX")


def observe(request: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: os.environ[name] for name in SEARCH if os.environ.get(name)}
    usual = platforms.default_environment(platforms.find_corex({**own, **request["env"]}), own)
    folders = os.pathsep.join([own.get("PATH", usual["PATH"]), usual["PATH"]]).split(os.pathsep)
    own["PATH"] = os.pathsep.join(dict.fromkeys(folders))
    facts = node.observe(request["python"], {**own, **request["env"]})
    if site := _user_site(request["user"], facts["python"]["executable"]):
        before = own.get("PYTHONPATH") or facts["env"].get("PYTHONPATH")
        own["PYTHONPATH"] = os.pathsep.join(filter(None, [before, site]))
        facts = node.observe(request["python"], {**own, **request["env"]})
    own["PATH"] = platforms.search_path([os.path.dirname(facts["python"]["executable"])], own["PATH"])
    facts["env"].update(own)
    env = platforms.service_environment(facts["env"], request["env"])
    facts["python"]["lacks"] = compilers.lack_for_extensions(facts["python"]["include"], env)
    return facts


def _user_site(user: Mapping[str, Any], python: str) -> str | None:
    """What `pip install --user` has filled. The server has another home, and would run older packages in silence."""
    name = user["name"].partition(":")[0] or "root"
    homes = (each.pw_dir for each in pwd.getpwall() if name in (each.pw_name, str(each.pw_uid)))
    env = {"HOME": next(homes, "/"), **user["env"]}
    asked = "import site; print(site.ENABLE_USER_SITE and site.getusersitepackages() or '')"
    site = children.run_checked([python, "-c", asked], 60, env).splitlines()[-1]
    return site if os.path.isdir(site) and os.listdir(site) else None


def describe(request: Mapping[str, Any]) -> dict[str, Any]:
    """The interpreter's answer, with each place at which it looks outlined in the copy."""
    answer, copy = Installs(request["python"], request["env"])._ask(request["names"]), request["copy"]
    sites = [os.path.realpath(site) for site in (*answer["path"], answer["purelib"]) if os.path.isdir(site)]
    for site in sites:
        os.makedirs(copy + site, exist_ok=True)
        for name in os.listdir(site):
            _outline(os.path.join(site, name), copy)
    for found in (*answer["before_path"].values(), *answer["after_path"].values()):
        found[:] = map(os.path.realpath, found)
        for path in found:
            _outline(path, copy)
    answer["path"] = list(dict.fromkeys(map(os.path.realpath, answer["path"])))
    answer["purelib"] = os.path.realpath(answer["purelib"])
    answer["standard"] = [name for each in answer["standard"] if os.path.isdir(each) for name in os.listdir(each)]
    return answer


def fetch(request: Mapping[str, Any]) -> dict[str, Any]:
    _copy_whole(request["path"], request["copy"])
    return {}


def _outline(path: str, copy: str) -> None:
    real = os.path.realpath(path)
    if not (os.path.isdir(real) or os.path.isfile(real)) or paths.is_within(real, os.path.dirname(copy)):
        return
    if real != path and not os.path.lexists(copy + path):
        os.symlink(os.path.relpath(real, os.path.dirname(path)), copy + path)
    if os.path.isfile(real) or real.endswith(distributions.SUFFIXES):
        if not os.path.lexists(copy + real):
            _copy_whole(real, copy)
        return
    os.makedirs(copy + real, exist_ok=True)
    if os.path.isfile(real + "/__init__.py") and not os.path.lexists(f"{copy}{real}/__init__.py"):
        open(f"{copy}{real}/__init__.py", "x").close()


def _below(path: str) -> Iterable[str]:
    """Itself too. Parents come first."""
    yield path
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            yield from _below(os.path.join(path, name))


def _copy_whole(path: str, copy: str) -> None:
    """It appears through one rename. Times are kept, for the bytecode. Of a mode, only `executable` is."""
    found = list(_below(path))
    size, free = sum(os.lstat(each).st_size for each in found), paths.free(copy)
    if size + SPARE > free:
        raise FleetError(
            f"The disk of {copy} has {free >> 20} MiB free, and a copy of the image's {path} would take {size >> 20} "
            f"MiB and leave under {SPARE >> 20}. Nothing was stopped. {MAKE_ROOM}"
        )
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as work:
        for each in found:
            target = f"{work}/new{each[len(path) :]}"
            if os.path.islink(each):
                leads = os.path.normpath(os.path.join(os.path.dirname(each), os.readlink(each)))
                os.symlink(os.readlink(each) if paths.is_within(leads, path) else leads, target)
            elif os.path.isdir(each):
                os.mkdir(target)
            elif os.path.isfile(each):
                stat = os.stat(each)
                os.chmod(shutil.copyfile(each, target), 0o755 if stat.st_mode & 0o100 else 0o644)
                os.utime(target, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        os.makedirs(os.path.dirname(copy + path), exist_ok=True)
        if os.path.lexists(copy + path):
            os.rename(copy + path, f"{work}/outline")
        os.rename(f"{work}/new", copy + path)


def main() -> None:
    """It reads the file `request` of its working folder, and writes `answer` there."""
    os.umask(0o022)
    with open("request", encoding="utf-8") as stream:
        request = json.load(stream)
    try:
        answer: dict[str, Any] = {
            "result": {"observe": observe, "describe": describe, "fetch": fetch}[sys.argv[1]](request)
        }
    except (FleetError, OSError) as error:
        answer = {"error": explain(error) if isinstance(error, OSError) else str(error)}
    with open("answer", "w", encoding="utf-8") as stream:
        json.dump(answer, stream)
