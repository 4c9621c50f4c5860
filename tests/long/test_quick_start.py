"""The quick start of docs/versions.md, as printed: an installed collection, the newest pip, real vLLM. Needs root."""

import os
import re
import shlex
import textwrap
import venv

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import lock

from tests.support import clones, lab
from tests.support.pack_files import write_files
from tests.support.traffic import ask
from tools import environments, runtimes
from tools.lab import access, disks
from tools.layout import CHECKOUT, LOCKS

DEMO = yaml.safe_load((CHECKOUT / "inventories/demo/group_vars/gpu-nodes.yml").read_text())["demo_current"]
WITHOUT_A_GPU = {"vllm_packs": DEMO["packs"], "vllm_args": DEMO["args"], "vllm_env": {"OMP_NUM_THREADS": "1"}}


@pytest.fixture
def node():
    """It has Python and a model, and no vendor's vLLM."""
    lab.control("up", "--nodes", "1")
    try:
        lab.control("reset")
        node = lab.Node("node1")
        node.host.check_output(f"rm -r /usr/local/corex* && ln -s {disks.SHARED_MODEL} /models/example")
        yield node
    finally:
        lab.control("down")


def controller(folder):
    """The environment of a user who has just installed Ansible and the collection, and has sudo on the node."""
    programs = folder / "venv" / "bin"
    venv.create(programs.parent, with_pip=True)
    env = clones.environment(folder / "home", programs)
    del env["ANSIBLE_REMOTE_TMP"]
    clones.run(programs / "pip", "install", "--upgrade", "pip", "-r", LOCKS / "ansible.txt", cwd=folder, env=env)
    installed = clones.install(f"git+{clones.repository(folder / 'origin').as_uri()}", folder / "home", programs)
    ssh = ["-F", str(access.SSH_CONFIG), "-o", f"HostName={access.addresses()['node1']}"]
    env.update(ANSIBLE_SSH_COMMON_ARGS=shlex.join(ssh), ANSIBLE_REMOTE_USER=disks.SUDO_USER)
    env["PATH"] += f"{os.pathsep}{environments.programs('uv')}"
    return env, installed


def test_it_deploys_with_no_warning(node, tmp_path):
    env, installed = controller(tmp_path)
    steps = (installed / "docs/versions.md").read_text().partition("## Quick start")[2].partition("\n## ")[0]
    locking, inventory, deploying = map(textwrap.dedent, re.findall(r"```\w+\n(.*?) *```", steps, flags=re.S))
    work = write_files(tmp_path / "work", {})

    clones.run("bash", "-ec", locking, cwd=work, env=env)
    versions = {package.name: package.version for package in lock.read(work / "vllm.lock").packages}
    assert versions["vllm"].startswith(f"{runtimes.CURRENT}.")

    described = yaml.safe_load(inventory)
    described["all"]["vars"].update(WITHOUT_A_GPU)
    cpu_lock = installed / runtimes.lock(runtimes.CURRENT).relative_to(CHECKOUT)
    write_files(work, {"inventory.yml": yaml.safe_dump(described), "vllm.lock": cpu_lock.read_text()})
    output = clones.run("bash", "-ec", f"{deploying}\necho $VLLM_API_KEY > key", cwd=work, env=env)
    print(output)

    assert re.search(r"gpu1\.example\.com +deployed", output)
    assert "WARNING]" not in output
    client = node.client(key=(work / "key").read_text().strip())
    assert "Paris" in ask(client)
    assert client.get(f"{node.url()}/version", cast_to=object)["version"] == versions["vllm"]
    assert node.status("/v1/models") == 401
