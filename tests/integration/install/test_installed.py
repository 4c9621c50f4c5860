"""From a tarball and from git, on the oldest and the newest ansible-core."""

import json
import os
import shutil
import sys
import tarfile
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support import clones
from tests.support.pack_files import write_files, write_pack
from tests.support.patch_node import contents
from tests.support.user import User
from tools import environments, install
from tools.layout import MODEL, VENDOR_PYTHON

pytestmark = pytest.mark.slow
SHIPPED = ["cpu_backend", "honor_host", "hot_path"]
TOP = {"MANIFEST.json", "FILES.json", "LICENSE", "README.md", "requirements.txt", "awx", "changelogs", "docs"}
TOP |= {"examples", "files", "inventories", "locks", "meta", "playbooks", "plugins", "roles", "tests"}


def test_the_tarball_holds_the_product_and_nothing_else(tarball, checkout):
    with tarfile.open(tarball) as archive:
        assert not [member.name for member in archive if member.issym()]
        names = {member.name for member in archive if member.isfile()}
    assert {name.split("/")[0] for name in names} == TOP
    assert not [name for name in names if "/." in name or "__pycache__" in name]
    partly = {"/".join(name.split("/")[:2]) for name in names if name.startswith(("tests/", "inventories/"))}
    assert partly == {"tests/sanity", "inventories/bi100", "inventories/demo", "inventories/qwen3_6"}
    # By default the build drops some names, such as *.retry. A pack must not lose a source that way.
    packs = {str(file.relative_to(checkout)) for file in (checkout / "files").rglob("*") if file.is_file()}
    assert packs <= names


def with_template_pack(user):
    """Beside the user's inventory. The second template is one expression, which Ansible would turn into a value."""
    steps = [{"template": {"src": f"{name}.j2", "dest": f"vllm/{name}.txt"}} for name in ("text", "value")]
    files = {"text.j2": "{{ inventory_hostname }}:{{ vllm_port }}\r\n", "value.j2": "{{ [vllm_port] }}\n"}
    write_pack(user.folder / "ours", steps, files)
    return "./ours"


def assert_rendered(host):
    assert (host.site / "vllm" / "text.txt").read_bytes() == f"node1:{host.port}\r\n".encode()
    assert (host.site / "vllm" / "value.txt").read_bytes() == f"[{host.port}]\n".encode()


def hooks_that_import(folder):
    """Arguments for two hooks that each import a `step.yml` of their own, which leaves a file beside itself."""
    words = []
    for hook in ("before_drain", "after_verify"):
        step = f"- ansible.builtin.raw: touch {folder / hook / 'ran'}\n"
        write_files(folder / hook, {"hook.yml": "- ansible.builtin.import_tasks: step.yml\n", "step.yml": step})
        words += ["-e", f"vllm_{hook}_tasks={folder / hook / 'hook.yml'}"]
    return words


def use_real_vllm(host):
    host.site, host.python, host.model = host.folder / "real", str(VENDOR_PYTHON), MODEL
    shutil.rmtree(host.site, ignore_errors=True)
    install.copy_vllm(host.site)
    host.env = {"PYTHONPATH": str(host.site), "VLLM_CPU_KVCACHE_SPACE": "1", "OMP_NUM_THREADS": "1"}
    flags = {"served_model_name": "smollm2", "device": "cpu", "dtype": "float32", "max_model_len": 2048}
    flags.update(disable_frontend_multiprocessing=True, guided_decoding_backend="lm-format-enforcer")
    host.variables.update(vllm_toolchain="host", vllm_args=flags, vllm_packs=list(SHIPPED))
    host.variables["vllm_agreement"] = False  # the demo's test covers it


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_tarball_deploys_on_the_oldest_core(tarball, host, tmp_path, is_real):
    programs = environments.programs("core-oldest")
    clones.install(tarball, tmp_path / "home", programs)
    user = User(host, tmp_path / "home", programs)
    # 2.16.20 says this of the task that it makes itself from a role's argument spec.
    user.foreign_warnings = ["Using a mapping for `action` is deprecated"]
    host.variables.update(vllm_packs=[], vllm_args={"served_model_name": "smollm2"})
    if is_real:
        use_real_vllm(host)
    host.variables["vllm_packs"].append(with_template_pack(user))

    assert "node1  deployed" in user.play("fleetops.vllm.deploy", *hooks_that_import(tmp_path / "hooks"))
    assert sorted(file.parent.name for file in tmp_path.glob("hooks/*/ran")) == ["after_verify", "before_drain"]
    question = {"model": "smollm2", "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    with closing(HTTPConnection("127.0.0.1", host.port, timeout=120)) as server:
        server.request("POST", "/v1/completions", json.dumps(question), {"Content-Type": "application/json"})
        assert "Paris" in json.load(server.getresponse())["choices"][0]["text"]
    assert_rendered(host)
    assert "node1  verified" in user.play("fleetops.vllm.verify")


def test_a_git_url_deploys_on_the_newest_core(checkout, tarball, host, tmp_path):
    programs = environments.programs("core-newest")
    installed = clones.install(f"git+{checkout.as_uri()}", tmp_path / "home", programs)
    assert set(os.listdir(installed)) == TOP
    galaxys_own = dict.fromkeys(["MANIFEST.json", "FILES.json"])
    assert contents(installed) | galaxys_own == contents(clones.install(tarball, tmp_path / "other")) | galaxys_own
    host.variables["ansible_python_interpreter"] = sys.executable  # this core cannot run modules on Python 3.8
    user = User(host, tmp_path / "home", programs)
    host.variables["vllm_packs"] = [with_template_pack(user)]

    assert "node1  deployed" in user.play("fleetops.vllm.deploy")
    assert host.listens()
    assert_rendered(host)

    host.stop()
    host.state = host.folder / "real-state"
    use_real_vllm(host)
    predicted = user.play("fleetops.vllm.deploy", "--check", "--diff")
    assert "node1  would change" in predicted and "would build hot_path" in predicted
    assert all(name in predicted for name in ("platforms/__init__.py", "api_server.py", "_custom_ops.py"))
