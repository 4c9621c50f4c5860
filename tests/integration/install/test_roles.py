"""A user's own playbook with one role, and no variable that the role does not need."""

import json

import pytest

from tests.support.fleet import release_pack
from tests.support.patch_node import contents
from tests.support.user import User

pytestmark = pytest.mark.slow


@pytest.fixture
def use(host, home):
    """Runs a role, and returns the value of an expression afterwards."""
    user = User(host, home)

    def run(role, expression, style="roles"):
        name = f"fleetops.vllm.{role}"
        result = user.folder / "result.json"
        note = {"copy": {"content": f"{{{{ {{'value': {expression}}} | to_json }}}}", "dest": str(result)}}
        play = {"hosts": "servers", "gather_facts": False}
        if style == "roles":
            play.update(roles=[name], tasks=[note])
        else:
            play.update(tasks=[{style: {"name": name}}, note])
        (user.folder / "site.yml").write_text(json.dumps([play]))
        user.play("site.yml")
        return json.loads(result.read_text())["value"]

    return run


def test_probe(host, use):
    assert use("vllm_probe", "vllm_probe.node.roots.vllm[0].path") == str(host.site / "vllm")
    assert not host.state.exists()


def test_patch(host, use, tmp_path):
    host.variables["vllm_packs"] = [release_pack(tmp_path / "p", version="7")]
    assert use("vllm_patch", "vllm_patch_result.changed", "include_role")
    assert (host.site / "vllm" / "__init__.py").read_text().endswith("RELEASE = '7'\n")
    assert not host.listens()


def test_kernels(host, use, tmp_path):
    kernel = {"name": "k", "dest": "vllm/k.so", "sources": ["k.cpp"], "load": "library", "exports": ["one"]}
    files = {"k.cpp": 'extern "C" int one() { return 1; }\n'}
    host.variables["vllm_packs"] = [release_pack(tmp_path / "p", files=files, kernels=[kernel])]
    host.variables["vllm_toolchain"] = "host"
    before = contents(host.site)
    assert use("vllm_kernels", "vllm_kernels_result.changed", "include_role")
    assert any(file.read_bytes()[:4] == b"\x7fELF" for file in (host.state / "kernels").rglob("*") if file.is_file())
    assert contents(host.site) == before


def test_server_and_then_health(host, use, tmp_path):
    host.variables["vllm_packs"] = [release_pack(tmp_path / "p")]
    release = use("vllm_server", "vllm_outcome.staged.release", "include_role")
    assert (host.service()["last_good"], host.listens()) == (release, True)
    del host.variables["vllm_packs"]
    verified = use("vllm_health", "vllm_health_result")
    assert verified["release"] == release and "known_answer" in verified["passed"]
