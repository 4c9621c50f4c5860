"""A lab node made up as a BI-V100 node, for molecule/bi100."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from tools.lab import access, disks, interpreter
from tools.layout import CHECKOUT, LOCAL

from . import bi100
from .fleet import FAKE_VLLM, Run, wait_for
from .nodes import COREX_TOOLS, write

NODE = "node1"
FOLDER = LOCAL / "bi100"  # molecule/bi100/inventory names what is in it
PAYLOAD = FOLDER / "checkout"
COREX_SITE = f"{disks.COREX}/lib64/python3/dist-packages"
COMPILER_LOG = f"{disks.COREX}/bin/clang++.log"


def ssh(command, stdin=b""):
    return subprocess.check_output([*access.ssh(NODE), command], input=stdin)


def upload(folder, destination):
    archive = subprocess.check_output(["tar", "-C", folder, "--owner=0", "--group=0", "-c", *os.listdir(folder)])
    ssh(f"mkdir -p {destination} && tar -C {destination} --no-overwrite-dir -x", archive)


def system_site():
    return f"/usr/local/lib/{interpreter.of_vendor().name}/site-packages"


def write_payload():
    shutil.rmtree(FOLDER, ignore_errors=True)
    bi100.write_checkout(PAYLOAD)
    server = (bi100.FILES / "api_server.py").read_bytes().replace(b"\n", b"\r\n")
    (PAYLOAD / "qwen3_6_scripts/api_server.py").write_bytes(server)


def install_image(tools):
    """The pinned files stay vLLM's own. The __init__.py files that would import its engine do not."""
    with tempfile.TemporaryDirectory() as folder:
        corex_site, site = Path(folder + COREX_SITE), Path(folder + system_site())
        for module in FAKE_VLLM.glob("vllm/*.py"):
            write(corex_site / "vllm" / module.name, module.read_text())
        write(corex_site / "vllm/stand_in.py", (FAKE_VLLM / "vllm/entrypoints/openai/api_server.py").read_text())
        write(corex_site / "vllm/model_executor/__init__.py")
        write(corex_site / "vllm/model_executor/models/__init__.py")
        write(site / "vendor.pth", "/opt/packages\n")
        bi100.write_vendor_packages(corex_site, site)
        shutil.copytree(bi100.FILES / "node", f"{folder}/opt/node")
        write(Path(folder + COMPILER_LOG))
        for tool in tools:
            shutil.copy(COREX_TOOLS / tool, f"{folder}{disks.COREX}/bin")
        upload(folder, "/")
    # The lab's own transformers is read-only, and would count as a second install.
    ssh(f"mkdir /opt/packages && ln -s {disks.SHARED_PACKAGES}/* /opt/packages && rm /opt/packages/transformers*")


def run_the_script():
    (FOLDER / "originals.tar").write_bytes(ssh(f"tar -C {COREX_SITE} --exclude=__pycache__ -c vllm"))
    upload(PAYLOAD, "/workspace")
    ssh(f"PYTHONPATH={COREX_SITE} /workspace/qwen3_6_scripts/patch_ops.sh && : >{COMPILER_LOG}")
    (FOLDER / "as-found.json").write_text(json.dumps(installed_files()))


def as_found():
    return json.loads((FOLDER / "as-found.json").read_text())


def installed_files():
    """The hash of every file in both site folders, by its path in that folder."""
    listing = "find . -type f ! -name '*.pyc' ! -name '.fleetops-vllm*' -exec sha256sum {} +"
    lines = ssh(f"cd {COREX_SITE} && {listing} && cd {system_site()} && {listing}").decode().splitlines()
    return {line[68:]: line[:64] for line in lines}


def ask(path, body=None):
    """The server's answer, or None if nothing listens."""
    headers = {"Authorization": f"Bearer {access.API_KEY.read_text()}"}
    url = f"http://{access.addresses()[NODE]}:1111{path}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return json.load(answer)
    except urllib.error.URLError as error:
        if isinstance(error.reason, ConnectionRefusedError):
            return None
        raise


def server():
    """The argv, environment and pid of the server, once it answers as it should."""
    wait_for(lambda: ask("/debug"))
    assert "Paris" in ask("/v1/completions", {"prompt": "The capital of France is"})["choices"][0]["text"]
    return ask("/debug")


def playbook(name, *options, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")}
    env.update(ANSIBLE_SHOW_CUSTOM_STATS="true", ANSIBLE_CALLBACK_RESULT_FORMAT="json")
    argv = [Path(sys.executable).with_name("ansible-playbook"), f"{name}.yml", "-e", json.dumps(variables)]
    argv += ["-i", "inventories/bi100", "-i", "molecule/bi100/inventory", "-l", "gpu-nodes", *options]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return Run(subprocess.run(argv, cwd=CHECKOUT, env=env, text=True, check=False, **streams))
