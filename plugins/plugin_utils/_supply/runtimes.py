"""Gives a node the environment of a lock: for the runtime module, and for staging."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from ...module_utils._base.errors import refuse
from ...module_utils._runtime import installing
from ...module_utils._runtime.installing import Install, Step
from ...module_utils._store import codec
from ...module_utils._store.parcels import Receipt
from .._inputs.fields import Fields
from . import downloads, lock
from .downloads import Target
from .transfer import Item, Line, Transfer


class Runtime(NamedTuple):
    lock: lock.Lock
    indexes: list[str]  # with any, the node downloads for itself


def read(line: Line, given: object, variable: str = "vllm_runtime", main: str = "vllm") -> Runtime:
    problems: list[str] = []
    fields = Fields(given, variable, problems)
    fields.allow("lock", "index")
    path, index = os.path.expanduser(fields.text("lock", required=True)), fields.texts("index")
    if not all("://" in url and len(url.split()) == 1 for url in index):
        fields.problem("'index' must be a URL, or a list of them.")
    refuse(f"Write `{variable}: {{lock: FILE}}`. Nothing was changed.", problems)
    found = lock.read(Path(path if os.path.isabs(path) else line.find(path)))
    return Runtime(found._replace(main=main), index)


def provide(line: Line, runtime: Runtime, args: Mapping[str, Any], check_mode: bool = False) -> dict[str, Any]:
    """`args` may have python, env and state_dir."""
    options = {name: args[name] for name in ("python", "env", "state_dir") if args.get(name)}

    def ask(**parts: Any) -> dict[str, Any]:
        step = codec.encode(Step(runtime.lock.digest, **parts))
        return line.call({**options, "step": step, "index": runtime.indexes}, "runtime")

    result = ask(hashes=[sha for package in runtime.lock.packages for sha in package.hashes])
    node = result.pop("lacking", None)
    if node is None:
        return result
    target = codec.decode(Target, node["target"])
    packages = runtime.lock.selected(target.markers)
    if check_mode:
        return result

    versions = {package.name: package.version for package in packages}
    pip = downloads.installer(runtime.lock, target)
    files = [] if pip.sha in node["held"] else [pip]
    if runtime.indexes:
        install = Install(uuid.uuid4().hex, pip.sha, versions, lines=[package.line for package in packages])
    else:
        held = target.choose(packages, node["held"])
        line.say(f"making the environment of {runtime.lock.path.name}: {len(packages) - len(held)} wheels to send")
        wheels = downloads.wheels(runtime.lock, [each for each in packages if each.name not in held], target, line.say)
        install = Install(
            uuid.uuid4().hex, pip.sha, versions, {**held, **{name: wheel.sha for name, wheel in wheels.items()}}
        )
        files += wheels.values()
    paths = {file.sha: file.path for file in files}
    items = {sha: Item(path.name, path.stat().st_size) for sha, path in paths.items()}
    begun = {sha: at for sha, at in node["begun"].items() if sha in items and at <= items[sha].size}
    sending = Transfer("wheels", items, {**dict.fromkeys(items, 0), **begun}, line.say)
    size, names = sending.remaining, {sha: item.name for sha, item in items.items()}
    installing.refuse_size("the wheels", size, node["free"], node["state_dir"])
    sending.to_node(
        line, paths.__getitem__, lambda path: codec.decode(Receipt, ask(parcel=path, names=names)["receipt"])
    )
    line.say(f"installing {len(packages)} packages, after {size / (1 << 20):.0f} MiB were sent")
    while "installed" in (result := ask(install=install)):
        line.say(_installing(result["installed"], len(packages)))
    return result


def _installing(installed: int, count: int) -> str:
    if not installed:
        return f"pip is reading the {count} wheels"
    return f"installing wheel {installed + 1} of {count}" if installed < count else "compiling the packages' bytecode"
