"""`vllm_command` through the playbooks."""

from pathlib import Path

import pytest

from tests.support.fleet import release_pack

ARGS = {"max_model_len": 999, "rope_scaling": {"b": 1, "a": 2}}


def pasted(host):
    """Returns the variables that leave everything to the command."""
    env = " ".join(f"{name}={value}" for name, value in host.env.items())
    command = f"""{env} {host.python} -m vllm.entrypoints.openai.api_server \\
        --model {host.model} --port {host.port} --max-model-len 999 --rope-scaling '{{"b": 1, "a": 2}}'"""
    return {"vllm_command": command, "vllm_python": None, "vllm_env": {}, "vllm_model": None}


def test_it_gives_the_release_that_the_variables_give(single):
    assert single.deploy(1, vllm_args=ARGS).results == {"node1": "deployed"}
    variables = pasted(single.node)
    assert single.deploy(1, **variables).results == {"node1": "unchanged"}
    assert single.play("status", **variables).results == {"node1": "ok"}
    single.events.clear()
    refused = single.deploy(1, **variables, vllm_args={"max_model_len": 10})
    assert "vllm_command sets max-model-len, and so does vllm_args" in "\n".join(refused.report)
    assert (refused.failed, single.events) == (["node1"], [("node1", "note")])


@pytest.mark.slow
def test_ansible_deploys_and_pins_with_nothing_but_the_command(fleet_of):
    fleet = fleet_of(1)
    node = fleet.hosts["node1"]
    inventory = {name: value for name, value in node.inventory().items() if name != "vllm_port"}
    node.inventory = lambda: {**inventory, **pasted(node), "vllm_packs": [release_pack(fleet.folder / "release")]}
    assert "vllm_port is 8000" in fleet.run("deploy", vllm_port=8000).output
    assert fleet.run("pin").results == {"node1": "unchanged"}
    assert fleet.run("deploy").results == {"node1": "deployed"}
    assert str(node.model) in Path(f"/proc/{node.debug()['pid']}/cmdline").read_text()


@pytest.mark.slow
def test_a_variant_overrides_the_command_and_serves_the_models_copy(single, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    variables = {
        "vllm_packs": [single.pack(1)],
        "vllm_command": "vllm serve --max-model-len 9000",
        "vllm_model": None,
        "vllm_model_source": {"controller": str(single.node.model)},
        "vllm_variants": {"longer": {"args": {"max_model_len": 10000}}},
        "vllm_compare_dir": str(tmp_path),
    }
    staged, on_node = [], single.on_node
    single.on_node = lambda *call: staged.append(call[2].get("request", {}).get("server")) or on_node(*call)
    assert single.play("compare", check_mode=True, **variables).failed == []
    found = {(server["args"]["max-model-len"], server["model"]) for server in filter(None, staged)}
    assert found == {(length, f"a copy of {single.node.model}") for length in (9000, 10000)}
