"""Deploy a real vLLM on this machine with deploy.yml, and ask it a question.

DEMO_PORT (default 8000) and DEMO_DIR (default .local/demo) move it, and VLLM=current takes the current vLLM in place of
0.6.3. inventories/demo reads all three.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

from . import install, prerequisites, runtimes
from .commands import ToolError, controller_environment, relay, run_tool, say
from .layout import CONTROLLER, LOCAL, VENDOR_SITE

NO_RELEASE = 78  # the launcher's exit status
QUESTION = "What is the capital of France?"
VERSIONS = {install.VLLM_VERSION: "", "current": "current"}  # each with its folder within the demo's
REQUEST = {"model": "smollm2", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 40}


def _folder() -> Path:
    return Path(os.environ.get("DEMO_DIR") or LOCAL / "demo").resolve()


def _version() -> str:
    text = os.environ.get("VLLM") or install.VLLM_VERSION
    if text not in VERSIONS:
        raise ToolError(f"VLLM is {text!r}. Expected {' or '.join(VERSIONS)}.")
    return text


def _port() -> int:
    text = os.environ.get("DEMO_PORT") or "8000"
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise ToolError(f"DEMO_PORT is {text!r}. Expected a number from 1 to 65535.")
    return int(text)


def _install_vllm(site: Path, source: Path) -> None:
    """The demo patches a copy of its own, so the one that tests and the lab start from stays pristine."""
    if site.exists():
        return
    partial = site.with_suffix(".partial")
    if partial.exists():
        shutil.rmtree(partial)
    install.copy_vllm(partial, source)
    partial.rename(site)


def _ask(url: str) -> str:
    request = urllib.request.Request(url, json.dumps(REQUEST).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return str(json.load(response)["choices"][0]["message"]["content"])
    except OSError as error:
        raise ToolError(f"{url} did not answer: {error}. Run `make demo` again.") from error


def _launchers(but: str | None = None) -> list[Path]:
    launchers = (_folder() / below / "state" / "launcher" for version, below in VERSIONS.items() if version != but)
    return [launcher for launcher in launchers if launcher.exists()]


def _stop(launcher: Path) -> int:
    """After a failed first deploy the launcher has no release, and so nothing to stop."""
    status = subprocess.run([sys.executable, launcher, "status"], capture_output=True, check=False).returncode
    if status == NO_RELEASE:
        return 0
    return subprocess.run([sys.executable, launcher, "stop"], check=False).returncode


def start() -> int:
    folder, port, version = _folder(), _port(), _version()
    prerequisites.require(compiler=version != "current")
    install.ansible()
    if version == "current":
        install.model(runtimes.python(runtimes.CURRENT))
        source = runtimes.site(runtimes.CURRENT)
    else:
        install.vendor()
        source = VENDOR_SITE
    _install_vllm(folder / VERSIONS[version] / "site", source)
    for launcher in _launchers(but=version):  # it holds the port
        _stop(launcher)

    arguments = ["-i", "inventories/demo", "deploy.yml", "-l", "gpu-nodes"]
    say(f"\n$ ansible-playbook {shlex.join(arguments)}")
    environment = {**controller_environment(), "DEMO_DIR": str(folder)}
    if sys.stdout.isatty():
        environment.setdefault("ANSIBLE_FORCE_COLOR", "1")
    if relay([CONTROLLER / "bin" / "ansible-playbook", *arguments], environment):
        raise ToolError(
            f"The deploy failed; the reason is above. If port {port} is taken, try `make demo DEMO_PORT={port + 1}`."
        )

    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    say(f"Question: {QUESTION}\nAnswer:   {_ask(url)}\n")
    say(f"Try it:   curl {url} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(REQUEST))}")
    say("Stop it:  make demo-stop")
    return 0


def stop() -> int:
    if not _launchers():
        say(f"No demo is deployed in {_folder()}.")
        return 0
    return max(map(_stop, _launchers()))


def main() -> int:
    commands = {"start": start, "stop": stop}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    return commands[parser.parse_args().command]()


if __name__ == "__main__":
    run_tool(main)
