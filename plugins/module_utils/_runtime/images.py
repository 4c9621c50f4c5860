"""What a node keeps of the images that its releases run from.

images/ENGINE.json     how that engine is reached
images/ID/root/        the image's site folders in outline, and in full each package that was read
images/ID/*.json       what containers have answered, so that a deploy with nothing to do starts none
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from contextlib import suppress
from typing import Any, Iterable, Iterator, Mapping, Sequence

from .._base import children, digests, durable, locks, processes
from .._base.blanking import looks_secret
from .._base.errors import Damaged, FleetError, refuse
from .._probe import gpus, node, platforms
from .._records.image import Image
from .._store.releases import ID_LENGTH
from .._store.store import Store
from .._supervisor import containers, systemctl
from .._supervisor.containers import FOLDER, Container, Engine, Mount
from . import image_helper, programs

TIMEOUT = 1800
_SHORT = {"-v": "--volume", "-e": "--env", "-p": "--publish", "-u": "--user", "-w": "--workdir", "-d": "--detach"}
_SHORT.update({"-m": "--memory", "-h": "--hostname", "-l": "--label", "-c": "--cpu-shares", "--net": "--network"})
_SWITCHES = ("--privileged", "--init", "--read-only", "--oom-kill-disable", "--no-hosts", "--rm", "--detach")
_OURS_ALREADY = ("--rm", "--network=host", "--pull=never", "--no-healthcheck")
_REFUSED = {
    "network publish publish-all expose ip ip6 pod": "the server has the node's network. Set vllm_host and vllm_port",
    "user userns": "set vllm_user",
    "env-file env-host secret": "set vllm_env or vllm_secret_env",
    "entrypoint workdir": "the command is made of vllm_python, vllm_model and vllm_args",
    "name detach interactive tty attach restart pid pull platform log-driver log-opt sig-proxy stop-signal cidfile "
    "replace rmi rootfs": "the launcher sees to that",
}
_SERVERS_OWN = (*image_helper.SEARCH, *gpus.SELECTORS, "HOME")
_CHOOSES = re.compile(
    r"""--gpus="?device=([^"]+)"?|--device=\w+\.com/gpu=(.+)|--device=/dev/(?:nvidia|iluvatar)(\d+)"""
    r"|--env=(?:NVIDIA|IX)_VISIBLE_DEVICES=(.+)"
)
_scratch: list[tempfile.TemporaryDirectory[str]] = []  # each goes when the module ends


def to_read(store: Store, provided: Mapping[str, Any] | None) -> Image | None:
    """For a module that changes nothing: the image that the runtime action has provided, if any."""
    if not provided:
        return None
    engine = Engine.find(provided["engine"])
    return opened(store, engine, provided["ref"], provided["id"], provided["options"], read_only=True)


def opened(store: Store, engine: Engine, ref: str, image_id: str, options: Sequence[str], read_only: bool) -> Image:
    name, kept = image_id.rpartition(":")[2][:ID_LENGTH], read_options(options)
    folder = store.path(FOLDER)
    if read_only and not (os.path.isdir(store.path(FOLDER, name)) and os.access(folder, os.W_OK)):
        _scratch.append(tempfile.TemporaryDirectory(prefix="fleetops-vllm-"))
        folder = os.path.realpath(_scratch[-1].name)
    image = Image(engine.name, image_id, ref, kept, os.path.join(folder, name))
    durable.make_folder(image.copy)
    if not read_only or folder != store.path(FOLDER):
        with locks.locked(folder, TIMEOUT):
            engine.note_in(folder)
    return image


def read_options(given: Sequence[str]) -> list[str]:
    """Each as --flag=value or a switch, so that none can take the image's name for its value."""
    words = [
        part for word in map(str, given) for part in (word.split(" ", 1) if re.match(r"-[\w-]+ ", word) else [word])
    ]
    options: list[str] = []
    problems: list[str] = []
    while words:
        flag, equals, value = words.pop(0).partition("=")
        if re.match(r"-[vepuwm].", flag):
            flag, equals, value = flag[:2], "=", (flag[2:] + equals + value)
        flag = _SHORT.get(flag, flag)
        if flag.startswith("--") and not (equals or flag in _SWITCHES) and words and not words[0].startswith("--"):
            equals, value = "=", words.pop(0)
        option = flag + equals + value
        if option not in _OURS_ALREADY:
            problems += _objections(flag, value if equals else None)
            options.append(option)
    refuse("`options` in vllm_runtime cannot be used, and nothing was changed:", problems)
    return options


def _objections(flag: str, value: str | None) -> Iterator[str]:
    """None shows a value, which may be a secret."""
    why = next((why for names, why in _REFUSED.items() if flag[2:] in names.split()), None)
    if not flag.startswith("-"):
        yield "A word belongs to no flag. The image goes into `image`, and vLLM's flags into vllm_args."
    elif why or not flag.startswith("--"):
        yield f"{flag}: {why or 'it is no long flag that is known here'}. Take it out."
    elif value is None and flag not in _SWITCHES:
        yield f"{flag} has no value. If it is a switch, write {flag}=true."
    elif flag == "--env" and value:
        name, equals, text = value.partition("=")
        if not equals or looks_secret(name, text) or name.startswith(("VLLM_", "PYTHON")) or name in _SERVERS_OWN:
            yield f"--env {name}: set it in vllm_env, or if it is a secret in vllm_secret_env."


def ask(image: Image, python: str, verb: str, request: Mapping[str, Any], platform: str = "cpu") -> dict[str, Any]:
    """What image_helper answers."""
    with tempfile.TemporaryDirectory(dir=image.folder) as work:
        durable.write_json(os.path.join(work, "request"), {**request, "copy": image.copy})
        durable.write(os.path.join(work, "helper"), programs.archive(image_helper, python))
        container = Container(image, python, platform, [Mount(image.folder, image.folder, is_writable=True)])
        finished = container.run([python, "-IS", "helper", verb], TIMEOUT, {}, work, None)
        answer = durable.read_json(os.path.join(work, "answer"))
    if answer is None:
        raise FleetError(
            f"{python} in {image.ref} {finished.explain()}\nSet vllm_python to a Python 3.8 or newer there."
        )
    if "error" in answer:
        raise FleetError(f"In {image.ref}: {answer['error']}")
    if verb != "observe":
        children.run_checked(["sync", "-f", image.folder], TIMEOUT, platforms.service_environment())
    return dict(answer["result"])


def remembered(image: Image, python: str, verb: str, request: Mapping[str, Any]) -> dict[str, Any]:
    durable.make_folder(image.copy)  # which may have been deleted by hand
    with locks.locked(image.folder, 2 * TIMEOUT):
        file = _memo(image, [python, verb, request])
        answer = _recall(file)
        if answer is None:
            answer = ask(image, python, verb, request)
            durable.write_json(file, answer)
        return answer


def observe(image: Image, python: str | None, env: Mapping[str, Any], afresh: bool = False) -> dict[str, Any]:
    """The facts of a node that runs this image. Its GPUs are asked from within only if it has no tool of its own."""
    wanted = {str(name): str(value) for name, value in env.items() if name in image_helper.SEARCH}
    own = platforms.service_environment(platforms.default_environment(platforms.find_corex({}), {}))
    vendor, tool = node.gpu_tool(own)
    by_devices = next((platform for platform in containers.DEVICES if containers.devices(platform)), "cpu")
    file = _memo(image, [python, wanted, not tool and by_devices != "cpu" and processes.boot_id()])
    durable.make_folder(image.copy)
    facts = _recall(file)
    if facts is None or (not tool and facts["platform"] != "cpu" and (afresh or _is_ailing(facts))):
        config = settings(image)
        named = python or _python_of_entrypoint(config)
        question = {"python": named, "env": wanted, "user": {"name": config.get("User") or "", "env": _env(config)}}
        facts = ask(image, named or "python3", "observe", question, "cpu" if tool else by_devices)
        durable.write_json(file, facts)
    if tool:
        cards, facts["gpu_error"] = gpus.observe(vendor, tool, node.tool_environment(own), gpus.DEADLINE)
        facts.update(gpus=_chosen(cards, image, env), driver=next((each["driver"] for each in cards), None))
        facts["platform"] = platforms.choose(vendor.platform, "corex" in facts["toolchains"], facts["torch"])
    gives_devices = any(each.startswith(("--device=", "--runtime=", "--privileged")) for each in image.options)
    facts["has_other_gpus"] = gives_devices and not (facts["gpus"] or facts["gpu_error"])  # which no tool of ours lists
    facts["gpu_groups"] = gpus.device_groups(facts["platform"])
    facts["toolchain"] = platforms.TOOLCHAINS[facts["platform"]]
    facts["service_manager"] = "systemd" if systemctl.is_running() else "process"
    for root in (root for roots in facts["roots"].values() for root in roots):
        root["path"] = image.outside(root["path"])
    return {**facts, "kind": node.kind(facts), "image": image.id}


def collect(store: Store, kept: Iterable[Image]) -> None:
    """The copies. The images themselves are the engine's."""
    needed = {image.folder for image in kept}
    for entry in os.scandir(store.path(FOLDER)) if os.path.isdir(store.path(FOLDER)) else ():
        if entry.is_dir() and entry.path not in needed:
            with suppress(FleetError), locks.locked(entry.path, 0):
                for name in sorted(os.listdir(entry), key=lambda name: not name.endswith(".json")):  # answers first
                    path = os.path.join(entry, name)
                    shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
                os.rmdir(entry)


def settings(image: Image) -> dict[str, Any]:
    """What its Dockerfile has set, such as Entrypoint and User."""
    return (Engine.running(image).inspect(image.id) or {}).get("Config") or {}


def _env(config: Mapping[str, Any]) -> dict[str, str]:
    return dict(each.partition("=")[::2] for each in config.get("Env") or [])


def _python_of_entrypoint(config: Mapping[str, Any]) -> str | None:
    """For an image that starts from a virtual environment which is not on its PATH, or that has no `python3`."""
    program = (config.get("Entrypoint") or config.get("Cmd") or [""])[0]
    folder, name = os.path.split(program)
    path = _env(config).get("PATH", children.SYSTEM_PATH)
    if name == "vllm" and os.path.isabs(folder) and folder not in path.split(os.pathsep):
        return os.path.join(folder, "python3")
    return str(program) if re.fullmatch(r"python[\d.]*", name) else None


def _is_ailing(facts: Mapping[str, Any]) -> bool:
    return bool(facts["gpu_error"] or any(card["fault"] for card in facts["gpus"]))


def _chosen(cards: list[gpus.Gpu], image: Image, env: Mapping[str, Any]) -> list[gpus.Gpu]:
    """Those that the options leave to the container."""
    matches = filter(None, map(_CHOOSES.fullmatch, image.options))
    named = {each for match in matches for each in "".join(match.groups("")).split(",")}
    counts = [int(each[len("--gpus=") :]) for each in image.options if re.fullmatch(r"--gpus=\d+", each)]
    if not named or "all" in named:
        return cards[: min(counts, default=None)]
    if set(env) & set(gpus.SELECTORS):
        raise FleetError("Both vllm_env and `options` in vllm_runtime choose among the GPUs. Choose in one place.")
    return [card for card in cards if named & {str(card["index"]), card["uuid"]}]


def _memo(image: Image, question: object) -> str:
    return os.path.join(image.folder, f"{digests.of_value([question, image.options])[:ID_LENGTH]}.json")


def _recall(file: str) -> dict[str, Any] | None:
    with suppress(Damaged):
        found: dict[str, Any] | None = durable.read_json(file)
        return found
    return None
