"""The server of a release that has an image: what its container sees of the node, and its start."""

# Part of the launcher, which is a program of its own and no module, so it prints.
# pylint: disable=ansible-bad-function
from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import Iterator, Mapping, NoReturn

from .._base import paths, processes
from .._base.children import Account
from .._base.errors import given
from .._engine import parallelism
from .._files import views
from .._model import named
from .._probe import distributions
from .._records.image import Image
from .._records.release import Release
from .._supervisor import containers
from .._supervisor.container_init import CACHES
from .._supervisor.containers import Container, Mount
from .._supervisor.process_group import INSTANCE
from .._supervisor.supervisor import Supervisor

INTERRUPTED = "running"  # in the run folder. It stays there unless the server ends by itself.
_SYSTEMS = re.compile(r"/(bin|boot|etc|lib\w*|opt|root|run|sbin|tmp|usr|var|var/tmp|(dev|proc|sys|usr)(/.*)?)?")


def mounts(release: Release) -> list[Mount]:
    """The model and what the flags name, at their own paths. The packs' results, over the image's packages."""
    server = given(release.server)
    read = [server.model] if server.model and os.path.isabs(server.model) else []
    read += filter(os.path.isabs, [release.env.get("HF_TOKEN_PATH", "")])
    written = caches(release)
    for flag, path, role in named.by(server.args):
        if role is not named.Role.OTHER:
            read.append(path)
        elif os.path.isdir(path) and not _SYSTEMS.fullmatch(os.path.normpath(path)):
            (read if "media" in flag else written).append(path)
    viewed = views.among(release.roots)
    read += [each for path, record in viewed.items() if record["top"] == paths.MODEL for each in (path, record["view"])]
    found = [Mount(path, os.path.normpath(path), is_writable=True) for path in written if os.path.isdir(path)]
    for path in filter(os.path.exists, read):
        found += _with_links(os.path.normpath(path), found)
    image = given(server.image)
    return [*found, *_in_volumes(found, image), *_packages(release, image)]


def _in_volumes(ours: list[Mount], image: Image) -> Iterator[Mount]:
    """What the server only reads is read-only also where a volume of the user's shows it a second time."""
    for target, source in containers.mounted_by(image.options).items():
        real = os.path.realpath(source)
        for mount in ours if os.path.isabs(source) else ():
            if not mount.is_writable and paths.is_within(mount.source, real):
                yield Mount(mount.source, os.path.normpath(os.path.join(target, os.path.relpath(mount.source, real))))


def caches(release: Release) -> list[str]:
    """The node's folders, which the launcher makes. One that it lacks may be meant to lie in a volume of the user's."""
    server = given(release.server)
    volumes = containers.mounted_by(given(server.image).options)
    values = [
        *(it for name, it in release.env.items() if CACHES.fullmatch(name)),
        str(server.args.get("download-dir")),
    ]
    return [
        folder
        for folder in map(os.path.normpath, filter(os.path.isabs, values))
        if not _SYSTEMS.fullmatch(folder)
        and (os.path.isdir(folder) or not any(paths.is_within(folder, target) for target in volumes))
    ]


def hidden(release: Release) -> Iterator[str]:
    """Where the user's options would show the server other files than those by which the release is known."""
    server = given(release.server)
    parts = [server.model or "", *(each.path for each in named.by(server.args) if each.role is named.Role.INPUT)]
    on_node = [os.path.normpath(path) for path in parts if os.path.isabs(path) and os.path.exists(path)]
    for target, source in containers.mounted_by(given(server.image).options).items():
        is_itself = os.path.isabs(source) and os.path.realpath(source) == os.path.realpath(target)
        if not is_itself and any(paths.is_within(target, path) for path in on_node):
            yield (
                f"`options` in vllm_runtime mounts something over {target}, where no rollback would cover it. "
                "Take that out: the model and the flags' files are mounted for you, and a pack can change them."
            )


def search_path(release: Release) -> list[str]:
    """What must lead PYTHONPATH. The packages themselves are where the image has them."""
    return [folder for folder in views.search_path(release.roots) if os.path.basename(folder) == "hooks"]


def user_of(release: Release) -> dict[str, str]:
    """torch asks for the account's name, which the image does not know."""
    return dict.fromkeys(("USER", "LOGNAME"), given(release.server).user or "vllm")


def _packages(release: Release, image: Image) -> Iterator[Mount]:
    viewed = {path: record for path, record in views.among(release.roots).items() if record["top"] != paths.MODEL}
    present = {path: record for path, record in viewed.items() if os.path.exists(record["view"])}
    for path, record in present.items():
        if record["top"].startswith(views.PAYLOAD):
            yield Mount(record["view"], record["view"], is_writable=True)
        elif record["files"]:
            yield Mount(record["view"], image.inside(path))
    # No mount takes a folder away, so the metadata of a version that a wheel has replaced shows the new one's.
    metadata = {each["top"]: each["view"] for each in present.values() if each["top"].endswith(distributions.SUFFIXES)}
    newer = {distributions.distribution_of(top): view for top, view in metadata.items()}
    for path in set(viewed).difference(present):
        if os.path.isdir(path) and path.endswith(distributions.SUFFIXES):
            view = newer.get(distributions.distribution_of(os.path.basename(path)))
            yield from [Mount(view, image.inside(path))] if view else []
    yield from (Mount(folder, folder) for folder in search_path(release))


def _with_links(path: str, others: list[Mount]) -> list[Mount]:
    """With what its links lead to, as in a hub's cache, wherever the container will look for that."""
    found = [Mount(os.path.realpath(path), path)]
    for mount in found:
        for folder, folders, files in os.walk(mount.source):
            for link in filter(os.path.islink, (os.path.join(folder, name) for name in folders + files)):
                seen_from = mount.target + folder[len(mount.source) :]
                source, target = os.path.realpath(link), os.path.normpath(os.path.join(seen_from, os.readlink(link)))
                if all(os.path.basename(os.path.dirname(each)) == "blobs" for each in (source, target)):
                    source, target = os.path.dirname(source), os.path.dirname(target)
                is_there = any(paths.is_within(target, each.target) for each in (*others, *found))
                is_circle = any(paths.is_within(each.source, source) for each in found)
                if os.path.exists(source) and not (is_there or is_circle):
                    found.append(Mount(source, target))
    return found


def wait_for_engine(supervisor: Supervisor) -> None:
    """At boot, and after its own restart. Then nothing is left of the last start."""
    engine, said = containers.Engine.running(given(supervisor.server.image)), None
    while not (finished := engine.run("ps", "--quiet")).ok:
        if finished != said:
            print(f"launcher: waiting for {engine.name}, which {finished.explain()}", flush=True)
        said = finished
        time.sleep(1)
    supervisor.remove_container()


def start(
    supervisor: Supervisor, release: Release, argv: list[str], env: Mapping[str, str], account: Account | None
) -> NoReturn:
    """We become the engine's client, which passes on the log, signals and the exit status."""
    store, server = supervisor.store, supervisor.server
    own = [
        Mount(store.path(name), store.path(name), is_writable=name != "witness") for name in ("home", "run", "witness")
    ]
    spans = bool(server.rank) or parallelism.may_span_nodes(server.args)
    container = Container(given(server.image), server.argv[0], release.platform, [*mounts(release), *own], spans)
    command = container.command(containers.server_name(store), "host", account)
    note, main = store.path("run", INTERRUPTED), given(processes.get(os.getpid()))
    order = containers.order(argv, {**user_of(release), **env}, store.path("run"), server.stop_timeout, note)
    reader, writer = os.pipe()

    def attend() -> None:
        """A stop ends us too. So if we outlive the client, the container was taken away, or the client killed."""
        os.close(reader)
        os.setpgid(0, 0)
        with suppress(BrokenPipeError), open(writer, "wb") as line:
            line.write(order)
            line.flush()
            processes.wait_until(lambda: processes.get(main.pid) != main, float("inf"), 0.2)
        if os.path.exists(note):
            print("launcher: restarting, because the container was ended from outside", flush=True)
            supervisor.restart_hung(main)

    processes.fork_apart(attend)
    os.dup2(reader, 0)
    marks = {name: env[name] for name in (INSTANCE, "FLEETOPS_VLLM_RUN_DIR") if name in env}
    marks.update((name, value) for name, value in os.environ.items() if name == "INVOCATION_ID")  # Podman reads it
    os.execve(command[0], command, {**container.engine.env, **marks})
