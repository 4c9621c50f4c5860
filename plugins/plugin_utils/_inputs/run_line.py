"""What a pasted `docker run` or `podman run` line says around the server's own command.

The server will have the node's network, and will see its model where the node has it. So published ports become its
address, and paths within volumes become the node's.
"""

from __future__ import annotations

import csv
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, Collection, Deque, Iterator, NamedTuple

from ...module_utils._base import paths
from ...module_utils._model import named
from .command_words import Word, refusal, split

_SHORT = {
    "c": "cpu-shares",
    "d": "detach",
    "e": "env",
    "h": "hostname",
    "i": "interactive",
    "l": "label",
    "m": "memory",
    "p": "publish",
    "q": "quiet",
    "t": "tty",
    "u": "user",
    "v": "volume",
    "w": "workdir",
}
# The collection names, pulls, starts, restarts and removes the container itself.
_OUR_SWITCHES = ("detach", "interactive", "tty", "rm", "quiet", "replace", "sig-proxy", "init")
_OURS = ("name", "restart", "pull", "expose")
_KEPT_SWITCHES = ("privileged", "read-only", "no-healthcheck", "oom-kill-disable")
_KEPT = re.compile(
    r"device(-cgroup-rule)?|runtime|ipc|uts|shm-size|ulimit|group-add|cap-(add|drop)|security-opt|tmpfs|label|hostname"
    r"|add-host|dns(-\w+)?|cpus|cpuset-(cpus|mems)|cpu-(shares|quota|period)|memory(-\w+)?|pids-limit|oom-score-adj"
)
_INSTEAD = {
    "user": "Name the server's account in vllm_user.",
    "env-file": "Put its variables in vllm_env, and its secrets in vllm_secret_env.",
    "workdir": "Take it out, and write whole paths.",
    "stop-timeout": "Set vllm_stop_timeout.",
}
_FOR_THE_ENGINE = re.compile(r"(NVIDIA|IX|ASCEND)_VISIBLE_DEVICES=|NVIDIA_(DRIVER_CAPABILITIES|DISABLE_REQUIRE)=")
CACHES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "MODELSCOPE_CACHE", "VLLM_CACHE_ROOT")
_IN_ROOTS_HOME = {"HF_HOME": "/root/.cache/huggingface", "HF_HUB_CACHE": "/root/.cache/huggingface/hub"}
# The collection keeps these itself, and shares them only between releases with the same code.
_COMPILED = re.compile(r"/root/(\.cache/(vllm|flashinfer)|\.triton)(/.*)?")
_PUBLISHED = re.compile(r"(?:(?:\[(?P<six>[^]]+)\]|(?P<four>[\d.]*)):)?(?P<outer>\d{1,5}):(?P<inner>\d{1,5})(?:/tcp)?")
_CDI = "nvidia.com/gpu="


class Volume(NamedTuple):
    source: str
    target: str
    words: list[str]
    is_read_only: bool


@dataclass
class RunLine:
    engine: str
    image: str = ""
    options: list[str] = field(default_factory=list)
    volumes: list[Volume] = field(default_factory=list)
    published: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)  # if it chooses some
    has_nodes_network: bool = False
    has_entrypoint: bool = False
    relies_on: list[str] = field(default_factory=list)  # the image's settings that the engine would have run
    reached: set[str] = field(default_factory=set)  # the targets of volumes that a path of the node now stands for

    def runtime(self, mounted: Collection[str], settings: object) -> dict[str, Any]:
        """The value of vllm_runtime. The collection has `mounted` those paths itself, and `settings` may name more."""
        options, named_too = list(self.options), str(_replaced(settings, dict.fromkeys(mounted, "")))
        for volume in self.volumes:
            # The engine would have to make a folder in it for our mount.
            is_in_the_way = volume.source != volume.target and any(paths.is_within(it, volume.target) for it in mounted)
            is_spent = volume.target in self.reached and volume.target not in named_too
            if not paths.is_within(volume.target, "/root"):
                options += [] if volume.target in mounted or (is_in_the_way and is_spent) else volume.words
            elif volume.target not in self.reached and not _COMPILED.fullmatch(volume.target):
                raise refusal(
                    f"has a volume at {volume.target}, and /root is not the server's home. Mount it elsewhere, and "
                    "name that place in a flag or a variable."
                )
        further = {"options": options, "relies_on": self.relies_on}
        return {"image": self.image, "engine": self.engine, **{key: it for key, it in further.items() if it}}

    def address(self, inside: dict[str, str]) -> dict[str, str]:
        """The host and the port on the node, for those that the flags give `inside` the container."""
        if self.has_nodes_network:
            return inside
        port, address = inside.get("port", "8000"), None
        for given in self.published:
            found = _PUBLISHED.fullmatch(given)
            if address or not (found and found["inner"] == port):
                raise refusal(f"has -p {given}. Only the server's own port can be kept, once, as in -p {port}:{port}.")
            address = {"host": found["six"] or found["four"] or "0.0.0.0", "port": found["outer"]}
        return address or {name: inside[name] for name in inside if name == "port"}  # no other machine reached it

    def on_node(self, path: str, what: str) -> str | None:
        """Where the node has a path of the container. None for one of the image itself."""
        volume = self._around(path)
        if volume is None:
            return None
        if not posixpath.isabs(volume.source):
            raise refusal(f"has {what} in the engine's own volume {volume.source}. Mount a folder of the node there.")
        self.reached.add(volume.target)
        return posixpath.normpath(posixpath.join(volume.source, posixpath.relpath(path, volume.target)))

    def input_on_node(self, path: str, what: str) -> str | None:
        """The same, for a part of the release. The server will read only what the node has there."""
        path = posixpath.normpath(path)
        found = self.on_node(path, what)
        for volume in self.volumes if found else ():
            if volume.target != path and paths.is_within(volume.target, path):
                raise refusal(
                    f"has a volume at {volume.target}, within {what}, which the server would no longer see. "
                    f"Put its content into {found}, or change the model's files with a pack."
                )
        return found

    def _around(self, path: str) -> Volume | None:
        around = (volume for volume in self.volumes if paths.is_within(posixpath.normpath(path), volume.target))
        return max(around, key=lambda each: len(each.target), default=None)

    def flag_on_node(self, name: str, value: Any) -> tuple[Any, list[str]]:
        """With the files that it reads where the node has them, since they are part of the release. Then those."""
        read = [each.path for each in named.by({name: value}) if each.role is not named.Role.OTHER]
        moved = {path: found for path in read if (found := self.input_on_node(path, path))}
        return _replaced(value, moved), list(moved.values())

    def env_on_node(self, given: dict[str, str]) -> dict[str, str]:
        env = dict(given)
        for name in CACHES:
            path = given.get(name) or _IN_ROOTS_HOME.get(name, "")
            follows_home = name == "HF_HUB_CACHE" and path not in (given.get(name), *(v.target for v in self.volumes))
            if path.startswith("/") and not follows_home and (found := self.on_node(path, path)):
                env[name] = found
                if (volume := self._around(path)) and volume.is_read_only and f"{found}:{found}:ro" not in self.options:
                    self.options += ["--volume", f"{found}:{found}:ro"]
        if self.gpus:  # a container numbers its GPUs from 0, in the order of the bus
            seen = {str(number): gpu for number, gpu in enumerate(sorted(self.gpus, key=lambda gpu: gpu.zfill(3)))}
            chosen = given.get("CUDA_VISIBLE_DEVICES", ",".join(seen)).split(",")
            if not set(chosen) <= set(seen):
                raise refusal("has a CUDA_VISIBLE_DEVICES beyond the GPUs that it gives the container. Keep one.")
            env["CUDA_VISIBLE_DEVICES"] = ",".join(seen[number] for number in chosen)
            env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return env


def _replaced(value: Any, moved: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, moved) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, moved) for item in value]
    whole = rf"(?<![\w.-])({'|'.join(map(re.escape, moved))})(?![\w./-])"
    return re.sub(whole, lambda found: moved[found[0]], value) if moved and isinstance(value, str) else value


def take(words: Deque[Word]) -> RunLine | None:
    """Leaves the server's own command in `words`, after the container's variables."""
    start = re.match(r"(sudo\0(-E\0)?)?([^\0]*/)?(docker|podman)\0(container\0)?run\0", "\0".join([*words, ""]))
    if not start:
        return None
    for __ in range(start[0].count("\0")):
        words.popleft()
    line, assignments, program = RunLine(start[4]), [], None
    for name, value in _options(words):
        if name == "entrypoint":
            program = split(value if value.startswith("[") else [value] if value else [])
        elif name == "env" and not _FOR_THE_ENGINE.match(value):
            assignments.append(_assignment(value))
        else:
            _note(line, name, value)
    if not words:
        raise refusal(f"has no image after the options of {line.engine} run. Add it.")
    line.image, line.has_entrypoint = str(words.popleft()), program is not None
    if program is None:
        line.relies_on = ["Entrypoint"] if words else ["Entrypoint", "Cmd"]
    inner = [*(program or []), *words]
    if len(inner) == 3 and posixpath.basename(inner[0]) in ("sh", "bash") and inner[1] == "-c":
        inner, line.has_entrypoint = split(str(inner[2])), True
    words.clear()
    words.extend([*assignments, *inner])
    return line


def _options(words: Deque[Word]) -> Iterator[tuple[str, str]]:
    """Each long name, and its value. That of a switch is empty."""
    while words and words[0].startswith("-"):
        word = words.popleft()
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
        else:
            name, equals, value = _SHORT.get(word[1:2], word[:2]), word[2:], word[2:].removeprefix("=")
            if name in _OUR_SWITCHES and equals and equals[0] != "=":  # as in -it
                words.appendleft(Word(f"-{value}"))
                value = ""
        if name in _KEPT_SWITCHES:
            yield name, value
        elif name not in _OUR_SWITCHES:
            yield name, value if equals or not words else str(words.popleft())


def _assignment(value: str) -> Word:
    name, equals, __ = value.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise refusal("has an -e that names no variable. Write -e NAME=value.")
    if not equals:
        raise refusal(f"has -e {name}, whose value only a shell has. Move it to vllm_env or vllm_secret_env.")
    return Word(value)


def _note(line: RunLine, name: str, value: str) -> None:
    if name in ("volume", "mount"):
        line.volumes.append(_volume(name, value))
    elif name == "publish":
        line.published.append(value)
    elif name in ("network", "net") and value in ("host", "bridge"):
        line.has_nodes_network = value == "host"
    elif name == "gpus":
        _give_gpus(line, _asked_gpus(value), ["--gpus", "all"])
    elif name == "device" and value.startswith(_CDI):
        _give_gpus(line, value.removeprefix(_CDI), ["--device", f"{_CDI}all"])
    elif name == "env" and value.startswith("NVIDIA_VISIBLE_DEVICES="):
        _give_gpus(line, value.partition("=")[2], ["--env", "NVIDIA_VISIBLE_DEVICES=all"])
    elif name in _KEPT_SWITCHES:
        line.options.append(f"--{name}={value}" if value else f"--{name}")
    elif name == "env" or _KEPT.fullmatch(name):
        line.options += [f"--{name}", value]
    elif name not in _OURS:
        advice = _INSTEAD.get(name, "Take it out.")
        raise refusal(f"has {name if name.startswith('-') else f'--{name}'}, which cannot be kept. {advice}")


def _asked_gpus(value: str) -> str:
    """Of --gpus, as a list."""
    found = re.fullmatch(r'"?(?:(?:count=)?(all|[1-9]\d?)|device=([^=]+?))"?', value)
    if not found:
        raise refusal(f"has --gpus {value}. Give all, a number, or '\"device=0,1\"'.")
    return found[2] or (found[1] if found[1] == "all" else ",".join(map(str, range(int(found[1])))))


def _give_gpus(line: RunLine, listed: str, words: list[str]) -> None:
    """The container gets all, and CUDA_VISIBLE_DEVICES chooses. So the node judges and claims the right ones."""
    if not re.fullmatch(r"all|(\d+|(GPU|MIG)-[\w-]+)(,(\d+|(GPU|MIG)-[\w-]+))*", listed):
        raise refusal(f"gives the container the GPUs {listed!r}. Give all, or their numbers.")
    line.gpus += [gpu for gpu in listed.split(",") if gpu not in ("all", *line.gpus)]
    line.options += [] if words[1] in line.options else words


def _volume(name: str, value: str) -> Volume:
    if name == "volume":
        source, target, *modes = value.split(":") if ":" in value else ["without a name", value]
        is_read_only = "ro" in ",".join(modes).split(",")
    else:
        keys = dict(part.partition("=")[::2] for part in next(csv.reader([value]), []))
        source = keys.get("source") or keys.get("src") or "without a name"
        target = keys.get("target") or keys.get("destination") or keys.get("dst") or ""
        is_read_only = keys.get("readonly", keys.get("ro")) in ("", "true", "1")
    if source.startswith(".") or not posixpath.isabs(target):
        raise refusal(f"has --{name} {value}, which depends on the working folder. Write whole paths.")
    return Volume(source, posixpath.normpath(target), [f"--{name}", value], is_read_only)
