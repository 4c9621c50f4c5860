"""Gives a node the environment of a lock: for the runtime module, and for staging."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

from ansible.errors import AnsibleConnectionFailure, AnsibleError

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._runtime import installing
from ...module_utils._runtime.installing import Install, Step, Upload
from ...module_utils._store import codec
from .._inputs.fields import Fields
from . import downloads, lock
from .downloads import File, Target
from .transfer import Line

BATCH_BYTES = 512 << 20  # what a lost connection may cost, and what the node's temporary folder holds at once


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
        install = Install(pip.sha, versions, lines=[package.line for package in packages])
    else:
        held = target.choose(packages, node["held"])
        line.say(f"making the environment of {runtime.lock.path.name}: {len(packages) - len(held)} wheels to send")
        wheels = downloads.wheels(runtime.lock, [each for each in packages if each.name not in held], target)
        install = Install(pip.sha, versions, {**held, **{name: wheel.sha for name, wheel in wheels.items()}})
        files += wheels.values()
    size = sum(file.path.stat().st_size for file in files)
    installing.refuse_size("the wheels", size, node["free"], node["state_dir"])
    *first, last = _batches(files)
    for batch in first:
        ask(uploads=list(map(partial(_send, line), batch)))
    uploads = list(map(partial(_send, line), last))
    line.say(f"installing {len(packages)} packages, after {size / (1 << 20):.0f} MiB were sent")
    return ask(uploads=uploads, install=install)


def _send(line: Line, file: File) -> Upload:
    try:
        return Upload(line.upload(str(file.path), file.sha), file.path.name, file.sha)
    except AnsibleConnectionFailure:
        raise
    except AnsibleError as error:
        raise FleetError(
            f"{file.path.name} could not be sent, and nothing was stopped. Check the free space of Ansible's "
            f"temporary folder on the node, which ansible_remote_tmp moves.\n{error}"
        ) from error


def _batches(files: list[File]) -> Iterator[list[File]]:
    """At least one."""
    batch: list[File] = []
    size = 0
    for file in files:
        size += file.path.stat().st_size
        if batch and size > BATCH_BYTES:
            yield batch
            batch, size = [], file.path.stat().st_size
        batch.append(file)
    yield batch
