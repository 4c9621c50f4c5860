"""Docker and Podman, through their command lines."""

from __future__ import annotations

import glob
import inspect
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Dict, Iterable, Mapping, NamedTuple, Sequence

from .._base import digests, durable, processes
from .._base.children import SYSTEM_PATH, Account, Finished
from .._base.errors import FleetError, given
from .._base.processes import Process
from .._records.image import Image
from .._store import codec
from .._store.store import Store
from . import container_init

FOLDER = "images"  # in the state folder
NAMES = ("docker", "podman")
TIMEOUT = 120
ENGINE_SECONDS = 30  # what an engine may take to stop a container, beyond the server's own time
ROOT = Account(0, 0, [])
# By platform, the devices that a container needs. NVIDIA's come from the engine, with the driver's libraries.
DEVICES = {"amd": ("/dev/kfd", "/dev/dri"), "corex": ("/dev/iluvatar[0-9]*", "/dev/itrctl")}
RDMA = "/dev/infiniband"
_NVIDIA = {"docker": "--gpus=all", "podman": "--device=nvidia.com/gpu=all"}
_NAMES_GPUS = ("--gpus=", "--runtime=", *(f"--device={each}" for each in ("/dev/kfd", "/dev/iluvatar", "/dev/nvidia")))
# What tells a client where its engine is. The launcher has no other environment, and at boot no login.
_SETTINGS = re.compile(r"PATH|HOME|DOCKER_(HOST|CONTEXT|CONFIG)|CONTAINERS_\w+|XDG_\w+_(HOME|DIRS?)|DBUS_SESSION\w+")
_BOOT = "import json; order = json.loads(input()); exec(order['source']); main(order)"
_ENGINES_FAILURE = 125
# A container gets what we have. An engine's own defaults are too low for NCCL, or more than the node allows.
_LIMITS = {"memlock": resource.RLIMIT_MEMLOCK, "nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}


@dataclass(frozen=True)
class Engine:
    name: str
    program: str
    env: Dict[str, str]

    @classmethod
    def find(cls, name: str | None, store: Store | None = None) -> Engine:
        """Without a name: the one that the state folder has used, or else the node's. Of two, a running Docker."""
        if name not in (None, *NAMES):
            raise FleetError(f"`engine` in vllm_runtime is {name!r}. Give docker or podman.")
        env = {variable: value for variable, value in os.environ.items() if _SETTINGS.fullmatch(variable)}
        path = env["PATH"] = os.pathsep.join([*filter(None, [env.get("PATH")]), SYSTEM_PATH])
        programs = {each: shutil.which(each, path=path) for each in ([name] if name else NAMES)}
        found = [cls(each, program, env) for each, program in programs.items() if program]
        if not found:
            raise FleetError(f"This node has no {' or '.join(programs)}, which an image needs. Install it.")
        used = [each for each in found if store and os.path.exists(store.path(FOLDER, f"{each.name}.json"))]
        first, *others = used or found
        if others:  # Podman may also answer to Docker's name
            version = first.run("version")
            first = first if version.ok and "Podman" not in version.output else others[0]
        if first.name == "docker" and not env.get("DOCKER_HOST", "unix://").startswith("unix://"):
            raise FleetError("DOCKER_HOST is no local socket, and containers need this node's files. Unset it.")
        return first

    @classmethod
    def of(cls, store: Store, name: str) -> Engine:
        """As the latest deploy has found it."""
        return cls.noted_in(store.path(FOLDER), name)

    @classmethod
    def running(cls, image: Image) -> Engine:
        return cls.noted_in(os.path.dirname(image.folder), image.engine)

    @classmethod
    def noted_in(cls, folder: str, name: str) -> Engine:
        with suppress(FleetError, codec.Malformed):
            return codec.decode(cls, durable.read_json(os.path.join(folder, f"{name}.json")))
        return cls.find(name)

    def note_in(self, folder: str) -> None:
        file = os.path.join(folder, f"{self.name}.json")
        if not os.path.exists(file) or self.noted_in(folder, self.name) != self:
            durable.write_json(file, codec.encode(self))

    def run(self, *words: str, timeout: float = TIMEOUT, env: Mapping[str, str] | None = None) -> Finished:
        """Its output has stderr only after a failure, since Podman warns there at every call."""
        try:
            done = subprocess.run(
                [self.program, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
                env={**self.env, **(env or {})},
                cwd="/",
                check=False,
            )
        except subprocess.TimeoutExpired:
            return Finished(None, "")
        except OSError as error:
            return Finished(127, f"{self.program}: {error.strerror}")
        return Finished(done.returncode, (done.stdout + done.stderr * bool(done.returncode)).decode(errors="replace"))

    def output(self, *words: str, timeout: float = TIMEOUT, env: Mapping[str, str] | None = None) -> str:
        finished = self.run(*words, timeout=timeout, env=env)
        if not finished.ok:
            raise FleetError(
                f"`{self.name} {' '.join(words)}` {finished.explain()}\n"
                f"Check that {self.name} runs, and that this account may use it, as with `become`."
            )
        return finished.output

    def inspect(self, ref: str) -> dict[str, Any] | None:
        """None if the node lacks that image."""
        finished = self.run("image", "inspect", "--", ref)
        if not finished.ok:
            self.output("images", "--quiet")  # raises if the engine itself is the cause
            return None
        found: dict[str, Any] = json.loads(finished.output)[0]
        return {**found, "Id": "sha256:" + found["Id"].rpartition(":")[2]}

    def remove(self, container: str) -> None:
        """If it is there, and the engine answers. The engine may be removing it already, and its name must be free."""

        def is_gone() -> bool:
            return (
                self.run("rm", "--force", "--volumes", container).ok
                or not self.run("container", "inspect", container).ok
            )

        processes.wait_until(is_gone, TIMEOUT, 0.2)

    def is_rootless(self) -> bool:
        if os.geteuid() == 0:
            return False
        return self.name == "podman" or "rootless" in self.output("info", "--format={{.SecurityOptions}}")


class Mount(NamedTuple):
    source: str
    target: str
    is_writable: bool = False

    def word(self) -> str:
        if set(self.source + self.target) & set(',"\n'):
            raise FleetError(f"{self.source} cannot be mounted, since it has a comma or a quote. Rename it.")
        return f"--mount=type=bind,source={self.source},target={self.target}" + ",readonly" * (not self.is_writable)


@dataclass(frozen=True)
class Container:
    """How one is made: for the server, and for each program that runs before it."""

    image: Image
    python: str  # the image's
    platform: str = "cpu"
    mounts: Sequence[Mount] = ()
    spans_machines: bool = False

    @property
    def engine(self) -> Engine:
        return Engine.running(self.image)

    def command(self, name: str, network: str, account: Account | None) -> list[str]:
        """ROOT is for a script, which may do in its own container what a Dockerfile may."""
        engine, options = self.engine, self.image.options
        words = ["run", "--rm", "--interactive", f"--name={name}", f"--network={network}", "--pull=never"]
        words += ["--log-driver=none", "--no-healthcheck", "--pids-limit=-1", "--security-opt=no-new-privileges"]
        words += ["--security-opt=label=disable"] * os.path.exists("/sys/fs/selinux/enforce")  # or no mount is read
        for limit, number in _LIMITS.items():
            words.append("--ulimit={0}={1}:{1}".format(limit, resource.getrlimit(number)[1]))
        words += _identity(account, engine.is_rootless())
        if not any(each.startswith(("--ipc=", "--shm-size=")) for each in options):
            half_the_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
            is_shared = self.platform in ("nvidia", "amd") and account is not ROOT
            words.append("--ipc=host" if is_shared else f"--shm-size={half_the_memory}")
        if not any(each.startswith(_NAMES_GPUS) or ".com/gpu=" in each for each in options):
            words += [_NVIDIA[engine.name]] if self.platform == "nvidia" else []
            words += [f"--device={path}" for path in devices(self.platform)]
        read_only = {(each.target, each.source) for each in self.mounts if not each.is_writable}
        options = [each for each in options if not read_only & _as_mounted(each)]
        taken = mounted_by(options)
        if self.spans_machines and os.path.isdir(RDMA) and not any(RDMA in each for each in options):
            words.append(f"--device={RDMA}")  # without it, NCCL falls back to TCP in silence
        if {"--read-only", "--read-only=true"}.intersection(options) and "/tmp" not in taken:
            words.append("--tmpfs=/tmp:exec,mode=1777")  # vLLM has its sockets there, and compilers their work
        words += [
            each.word() for each in {each.target: each for each in self.mounts}.values() if each.target not in taken
        ]
        entry = [f"--entrypoint={self.python}", self.image.id, "-IS", "-c", _BOOT, name]
        return [engine.program, *words, *options, *entry]

    def run(
        self, argv: Sequence[str], timeout: float, env: Mapping[str, str], folder: str, account: Account | None
    ) -> Finished:
        """In a throwaway container without a network."""
        engine, name = self.engine, f"fleetops-vllm-{uuid.uuid4().hex[:12]}"
        command = self.command(name, "none", account)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as complaints:
            client = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=output, stderr=complaints, env=engine.env, cwd="/"
            )
            with given(client.stdin) as line:
                with suppress(BrokenPipeError):
                    line.write(order(argv, env, folder))
                with suppress(subprocess.TimeoutExpired):
                    client.wait(timeout)
            status = client.returncode
            if status is None:
                engine.remove(name)
                client.kill()
                client.wait()
            output.seek(0)
            complaints.seek(0)
            text, said = (each.read().decode(errors="replace") for each in (output, complaints))
        if status and _ENGINES_FAILURE <= status < 128 and not text:
            raise FleetError(
                f"{engine.name} cannot run {self.python} in {self.image.ref}, and nothing was stopped. Check "
                "vllm_python, which names the image's own Python, `options` in vllm_runtime, and for a GPU the "
                "vendor's container toolkit. If only root may run that Python, set vllm_user to root. "
                f"It {Finished(status, said).explain()}"
            )
        was_signalled = status is not None and 128 < status <= 128 + signal.SIGSYS
        return Finished(128 - given(status) if was_signalled else status, text)


def order(argv: Sequence[str], env: Mapping[str, str], folder: str, patience: int = 0, note: str = "") -> bytes:
    """For container_init. `note` is a file that stays if the program has not ended by itself."""
    parts = {"argv": list(argv), "env": dict(env), "folder": folder, "patience": patience, "note": note}
    return json.dumps({**parts, "source": inspect.getsource(container_init)}).encode() + b"\n"


def devices(platform: str) -> list[str]:
    """None unless the node has the first kind."""
    found = [sorted(glob.glob(pattern)) for pattern in DEVICES.get(platform, ())]
    return [path for each in found for path in each] if found and found[0] else []


def mounted_by(options: Iterable[str]) -> dict[str, str]:
    """The places in the container at which the user's options mount something, each with its source if it has one."""
    found = {}
    for flag, __, value in (each.partition("=") for each in options):
        if flag in ("--volume", "--tmpfs"):
            source, target = (value if flag == "--volume" and ":" in value else f":{value}").split(":")[:2]
            found[target] = source
        elif flag == "--mount":
            fields = dict(field.partition("=")[::2] for field in value.split(","))
            source = fields.get("source") or fields.get("src") or ""
            found.update((fields[key], source) for key in ("target", "dst", "destination") if key in fields)
    return {os.path.normpath(target): source for target, source in found.items()}


def _as_mounted(option: str) -> set[tuple[str, str]]:
    return {(target, os.path.realpath(source)) for target, source in mounted_by([option]).items() if source}


def server_name(store: Store) -> str:
    return f"fleetops-vllm-server-{digests.of_value(store.folder)[:12]}"


def inhabitants(name: str) -> list[Process]:
    """The processes of a container of ours, in the order of their birth. They are found without its engine."""
    wanted = [b"-IS", b"-c", _BOOT.encode(), name.encode(), b""]
    first = (each for each in processes.every() if processes.read(each.pid, "cmdline").split(b"\0")[1:] == wanted)
    return sorted(set(processes.with_descendants(first)), key=lambda each: (each.start, each.pid))


def _identity(account: Account | None, is_rootless: bool) -> list[str]:
    """In a rootless engine, root is whoever runs that."""
    if account is ROOT:
        return ["--user=0:0"]
    uid, gid, groups = ROOT if is_rootless else account or (os.geteuid(), os.getegid(), os.getgroups())
    words = [f"--user={uid}:{gid}", *(f"--group-add={each}" for each in groups if each != gid), "--cap-drop=ALL"]
    return words + ["--cap-add=DAC_OVERRIDE"] * (uid == 0)  # root reads a model whoever owns it, as on the node
