"""Follows each page of the manual from an empty folder, with the installed collection and the stand-in server.

Inventories, packs and commands stay as printed. What this machine lacks is put over them, in host_vars: the nodes are
folders, and nothing is reached beyond them. A command that needs more, such as a GPU, is only loaded by Ansible.
"""

import json
import os
import re
import shutil

import pytest
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from markupsafe import _speedups  # for a compiled module

from tests.support import clones, manual
from tests.support.fleet import FAKE_VLLM, Host, free_port
from tests.support.pack_files import commit_all, git, write_files, write_pack
from tests.support.wheelhouse import Wheelhouse

pytestmark = pytest.mark.slow

# systemd, hardware, an image, or another machine
NEEDS_MORE = re.compile(r"fleetops\.vllm\.(router|bake|image)\b|-i inventories/|://|\bimage\b|vllm_runtime|_source")
HARMLESS = re.compile(r"mkdir |export VLLM_API_KEY=|git -C ~/vllm ")  # the other commands that a page may rely on
PLAIN = "all:\n  hosts: {gpu1.example.com: }\n"
FIX = "--- /dev/null\n+++ b/vllm/fixed.py\n@@ -0,0 +1 @@\n+# fixed\n"


class Reader:
    def __init__(self, folder, home):
        self.folder, self.hosts, self.packs = write_files(folder / "work", {}), {}, []
        self.installed = home / "collections/ansible_collections/fleetops/vllm"
        nowhere = {"ANSIBLE_SSH_EXECUTABLE": shutil.which("false"), "VLLM_API_KEY": "the-readers-key"}
        self.env = {**clones.environment(home), **nowhere, "HOME": str(self.folder), "ANSIBLE_PIPELINING": "1"}

    def take(self, inventory):
        write_files(self.folder, {"inventory.yml": inventory})
        house = Wheelhouse(self.folder)
        os.rename(house.lock(house.vllm("0.6.3"))["lock"], self.folder / "vllm.lock")
        self.vaulted = dict.fromkeys(re.findall(r"\bvault_\w+", inventory), "from-the-vault")
        self.keeps_lock = "lock: vllm.lock" in inventory
        for host in InventoryManager(DataLoader(), [str(self.folder / "inventory.yml")]).get_hosts():
            self.hosts[host.name] = Host(self.folder.parent / host.name)
        for host in self.hosts.values() if "vllm_replica" in inventory else ():
            write_files(host.site, {"vllm/engine/arg_utils.py": 'FLAGS = ["--nnodes"]\n'})
        self.meeting_port = free_port()
        self.describe_nodes()

    def describe_nodes(self):
        unset = ["vllm_router_host", "vllm_command", "vllm_model_source", *["vllm_runtime"] * (not self.keeps_lock)]
        for name, host in self.hosts.items():
            here = {
                "ansible_become": False,
                "vllm_preflight": False,
                "vllm_host": "127.0.0.1",
                "vllm_address": "127.0.0.1",
            }
            here.update(vllm_replica_port=self.meeting_port, vllm_packs=self.packs, **dict.fromkeys(unset))
            here.update({"vllm_env": {}} if self.keeps_lock else {})
            write_files(
                self.folder, {f"host_vars/{name}.json": json.dumps({**host.inventory(), **here, **self.vaulted})}
            )

    def add_pack(self, path):
        self.packs.append(f"./{path}")
        self.describe_nodes()

    def run(self, *commands):
        script = "\n".join(commands)
        output = clones.run("bash", "-ec", script, cwd=self.folder, env=self.env)
        assert [line for line in re.findall(r"WARNING\]: (.*)", output) if "in group names" not in line] == []
        return output

    def play(self, playbook, *options):
        return self.run(" ".join(["ansible-playbook -i inventory.yml", f"fleetops.vllm.{playbook}", *options]))

    def stop(self):
        for host in self.hosts.values():
            host.stop()


@pytest.fixture
def reader(tmp_path, home):
    made = Reader(tmp_path, home)
    yield made
    made.stop()


def each(items, page=lambda item: item.page):
    """Those of the README are part of `make test`."""
    return [
        pytest.param(item, id=manual.name(page(item)), marks=[pytest.mark.long] * (page(item) != manual.README))
        for item in items
    ]


def runs_here(command):
    return manual.plays(command) and "-i inventory.yml" in command and not NEEDS_MORE.search(command)


def pages_that(test):
    return each([page for page in manual.PAGES if any(map(test, manual.commands(page)))], lambda page: page)


@pytest.mark.parametrize(
    "example", each(e for e in manual.inventories() if e not in manual.inventories(manual.README)[:1])
)
def test_each_inventory_deploys(reader, example):
    reader.take(example.text)
    output = reader.play("deploy")
    assert [name for name in reader.hosts if not re.search(rf"{re.escape(name)} +deployed", output)] == []
    assert any(host.listens() for host in reader.hosts.values())


def prepare(reader, page, commands):
    """What the page takes for granted: its files, a clone with a fix, and earlier deploys."""
    for example in manual.examples(page):
        write_files(reader.folder, {example.file: example.text} if example.file and not example.is_inventory else {})
        for path in re.findall(r"_packs: \[(\w+/\w+)\]", example.text):
            write_pack(reader.folder / path, [{"copy": {"content": "", "dest": "vllm/new.py"}}])
    clone = reader.folder / "vllm"
    shutil.copytree(FAKE_VLLM / "vllm", clone / "vllm", ignore=shutil.ignore_patterns("__pycache__"))
    commit_all(clone)
    (clone / "vllm/toy.py").write_text((clone / "vllm/toy.py").read_text() + "# fixed\n")
    commit_all(clone)
    git(clone, "tag", "COMMIT")
    for host in reader.hosts.values() if "vllm_reference" in str(commands) else ():
        write_files(host.site, {"vllm/faults.txt": "thinks"})  # gives log-probabilities
    if not manual.inventories(page):
        reader.play("deploy", "-e vllm_label=LABEL")
    if any("rollback" in command for command in commands):
        reader.play("deploy", "-e vllm_stop_timeout=3")


@pytest.mark.parametrize("page", pages_that(runs_here))
def test_the_commands_of_each_page_succeed(reader, page):
    reader.take(next((example.text for example in manual.inventories(page)), PLAIN))
    commands = [command for command in manual.commands(page) if runs_here(command) or HARMLESS.match(command)]
    prepare(reader, page, commands)
    for folder in re.findall(r"^mkdir (\w+)$", "\n".join(commands), flags=re.M):
        reader.add_pack(folder)
    anyone = rf"(?<= -l )(?!gpu-nodes|{'|'.join(map(re.escape, reader.hosts))})\S+"
    output = reader.run(*(re.sub(anyone, next(iter(reader.hosts)), command) for command in commands))
    assert output.count("PLAY RECAP") == len(list(filter(runs_here, commands)))
    assert "no hosts matched" not in output


def needing_more(command):
    """Its inventory and playbook, unless it is for a checkout."""
    named = re.search(r"^ansible-playbook -i (\S+) (fleetops\.vllm\.\w+)", command)
    return named.groups() if named and not runs_here(command) else None


@pytest.mark.parametrize("page", pages_that(needing_more))
def test_ansible_loads_the_commands_that_need_more_than_this_machine(reader, page):
    reader.take(PLAIN)
    (reader.folder / "inventories").symlink_to(reader.installed / "inventories")
    for inventory, playbook in sorted(set(filter(None, map(needing_more, manual.commands(page))))):
        command = ["ansible-playbook", "--list-tasks", "-i", inventory, playbook]
        output = clones.run(*command, cwd=reader.folder, env=reader.env)
        assert "tasks:" in output and "Unable to parse" not in output


def files_of(pack, site):
    """Stand-ins for the sources that a pack names. What it edits is put into the node's vLLM."""
    files = {}
    for kind, step in ((kind, step) for entry in pack.get("steps", []) for kind, step in entry.items()):
        if kind == "edit":
            write_files(site, {step["path"]: f"{step['find']}\n"})
        elif kind == "shell":
            files.update({f"{need}/file": "" for need in step.get("needs", [])})
            files[step["src"]] = f"cp {_speedups.__file__} {site}/vllm/_speedups.so\n"
        elif isinstance(step, dict) and "src" in step:
            files[step["src"]] = FIX if kind == "diff" else "# new\n"
    for kernel in pack.get("kernels", []):
        named = [path for key in ("sources", "headers", "inputs") for path in kernel.get(key, [])]
        files.update({path.replace("*", "one") if "." in path else f"{path}/file": "" for path in named})
    write_files(site, {f"{name.replace('.', '/')}.py": "" for name in pack.get("imports", []) if "/" not in name})
    return files


@pytest.mark.parametrize("example", each(example for example in manual.examples() if example.is_pack))
def test_each_pack_is_pinned_and_staged(reader, example):
    reader.take(PLAIN)
    (host,) = reader.hosts.values()
    head = "" if "format" in example.value else "format: 1\nname: example\n"
    write_files(reader.folder / "example", {"pack.yml": head + example.text, **files_of(example.value, host.site)})
    reader.add_pack("example")
    assert re.search(r"gpu1\.example\.com +(pinned|unchanged)", reader.play("pin"))
    if "kernels" not in example.value:  # whose compilers this machine may lack
        assert re.search(r"gpu1\.example\.com +would change.* [1-9]\d* files?", reader.play("deploy", "--check"))
