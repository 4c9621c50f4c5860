"""All that a deploy needs to know about a node, observed without importing vLLM or torch."""

from __future__ import annotations

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Mapping

from .._base import digests, paths
from .._base.children import SYSTEM_PATH
from .._base.errors import FleetError
from . import compilers, gpus, machine, platforms
from .installs import Installs, Root
from .platforms import service_environment

PACKAGES = ("vllm", "transformers", "torch", "triton", "ixformer")
_ABOUT_PYTHON = ("executable", "version", "path", "abi", "include", "ext_suffix")


def _interpreter(python: str | None, path: str) -> str:
    found = shutil.which(python or "python3", path=path)
    if not found:
        where = "is no executable file" if python and os.sep in python else f"is not in {path}"
        raise FleetError(f"{python or 'python3'} {where}. Set vllm_python to the interpreter that runs vLLM.")
    return os.path.abspath(found)


def interpreter(python: str | None, env: Mapping[str, Any]) -> str:
    """The program that `python` runs, looked up as for the service."""
    wanted = {str(name): str(value) for name, value in env.items()}
    service_env = service_environment(platforms.default_environment(platforms.find_corex(wanted), wanted), wanted)
    return str(Installs(_interpreter(python, service_env["PATH"]), service_env).interpreter["executable"])


def gpu_tool(env: Mapping[str, str]) -> tuple[gpus.Vendor, str | None]:
    path = os.pathsep.join([env["PATH"], os.environ.get("PATH", SYSTEM_PATH), platforms.rocm_programs(env)])
    tools = ((vendor, shutil.which(vendor.tool, path=path)) for vendor in gpus.VENDORS)
    return next((found for found in tools if found[1]), (gpus.NVIDIA, None))


def tool_environment(env: Mapping[str, str]) -> dict[str, str]:
    """A container may show the driver's libraries only to the shell that Ansible runs in."""
    libraries = filter(None, (each.get("LD_LIBRARY_PATH") for each in (env, os.environ)))
    return {**env, "LD_LIBRARY_PATH": os.pathsep.join(libraries)}


def _describe(top: str, root: Root, active: bool) -> dict[str, Any]:
    described = {**root._asdict(), "active": active}
    if top == "vllm":
        models = os.path.join(root.path, "model_executor", "models")
        names = paths.names(models)
        described["model_modules"] = sorted(name for name in names if name.endswith(".py"))
    return described


def kind(facts: Mapping[str, Any]) -> str:
    """A short name that is equal on nodes which need the same binaries."""
    torch = facts["torch"] and [facts["torch"]["version"], facts["torch"]["cxx11_abi"]]
    versions = {name: compiler["version"] for name, compiler in facts["toolchains"].items()}
    corex = facts["corex"] and facts["corex"]["version"]
    digest = digests.of_value([facts["machine"], facts["python"]["abi"], torch, versions, corex])
    architectures = {gpu["arch"] or "unknown" for gpu in gpus.identified(facts["gpus"])}
    return "-".join([facts["platform"], *sorted(architectures), digest[:8]])


def observe(python: str | None, env: Mapping[str, Any], gpu_deadline: float = gpus.DEADLINE) -> dict[str, Any]:
    """The node's facts, as the interpreter `python` sees them under the platform's defaults and then `env`."""
    wanted = {str(name): str(value) for name, value in env.items()}
    corex = platforms.find_corex(wanted)
    defaults = platforms.default_environment(corex, wanted)
    executable = _interpreter(python, wanted.get("PATH", defaults["PATH"]))
    if os.path.exists(os.path.join(os.path.dirname(os.path.dirname(executable)), paths.ENVIRONMENT_RECORD)):
        defaults.pop("PYTHONPATH", None)  # the vendor's packages would hide the lock's
    # A virtual environment's programs, ninja among them, lie beside its interpreter.
    defaults["PATH"] = platforms.search_path([os.path.dirname(executable)], defaults["PATH"])
    service_env = service_environment(defaults, wanted)
    tool_path = os.pathsep.join([service_env["PATH"], defaults["PATH"], os.environ.get("PATH", SYSTEM_PATH)])
    vendor, tool = gpu_tool({**service_env, "PATH": tool_path})
    tool_env = tool_environment(service_env)

    with ThreadPoolExecutor(8) as pool:
        asking_gpus = pool.submit(gpus.observe, vendor, tool, tool_env, gpu_deadline) if tool else None
        programs = compilers.locate(corex, wanted, tool_path)
        asking_compilers = {name: pool.submit(compilers.observe, path, service_env) for name, path in programs.items()}
        installs = Installs(executable, service_env)
        about = {name: installs.interpreter[name] for name in _ABOUT_PYTHON}
        roots = dict(zip(PACKAGES, pool.map(installs.find, PACKAGES)))
        torch = machine.observe_torch(roots["torch"][0].path, roots["torch"][0].version) if roots["torch"] else None
    cards, gpu_error = asking_gpus.result() if asking_gpus else ([], None)

    platform = platforms.choose(vendor.platform if tool else None, "corex" in programs, torch)
    facts = {
        "python": {**about, "has_headers": os.path.isfile(os.path.join(about["include"], "Python.h"))},
        "env": defaults,
        "platform": platform,
        "machine": machine.observe_machine(),
        "gpus": cards,
        "gpu_error": gpu_error,
        "gpu_groups": gpus.device_groups(platform),
        "driver": next((card["driver"] for card in cards if card["driver"]), None),
        "corex": corex,
        "packages": {top: found[0].version if found else None for top, found in roots.items()},
        "roots": {top: [_describe(top, root, root is found[0]) for root in found] for top, found in roots.items()},
        "torch": torch,
        "toolchain": platforms.TOOLCHAINS[platform],
        "toolchains": {name: asking.result() for name, asking in asking_compilers.items()},
        "ninja": shutil.which("ninja", path=os.pathsep.join([os.path.dirname(executable), service_env["PATH"]])),
        "service_manager": "systemd" if os.path.isdir("/run/systemd/system") else "process",
    }
    return {**facts, "kind": kind(facts)}


def vllm_folder(facts: Mapping[str, Any]) -> str | None:
    return next((root["path"] for root in facts["roots"]["vllm"]), None)
