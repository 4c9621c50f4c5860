"""A fleet that the released collection has deployed, under today's. Never adapt these to a change of the product."""

import json
import re

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import variables

from tests.support import released
from tests.support.fleet import ROOT, Fleet, release_pack, wait_for
from tests.support.patch_node import snapshot

KERNEL = {
    "name": "k",
    "command": ["sh", "-c", "date +%N > out.txt"],
    "inputs": ["pack.yml"],
    "outputs": [{"src": "out.txt", "dest": "vllm/", "load": "none"}],
}
CHECK = {"name": "mine", "requests": {"z": {"path": "/health"}}, "expect": ["z.status == `200`"]}
OWN_ROLLOUT = """
- hosts: all
  gather_facts: false
  module_defaults:
    fleetops.vllm.stage: &node {state_dir: "{{ vllm_state_dir }}"}
    fleetops.vllm.release: *node
    fleetops.vllm.health: *node
    fleetops.vllm.status_info: *node
  tasks:
    - fleetops.vllm.node_info: {python: "{{ vllm_python }}", env: "{{ vllm_env }}"}
      register: probe
    - fleetops.vllm.stage:
        node: "{{ probe.node }}"
        env: "{{ vllm_env }}"
        packs: "{{ vllm_packs }}"
        server: {model: "{{ vllm_model }}", args: {}, host: 127.0.0.1, port: "{{ vllm_port }}", manager: process,
                 allow_unauthenticated: false, name: vllm, stop_timeout: 1}
      register: staged
    - fleetops.vllm.release: {state: "{{ item }}", release: "{{ staged.release }}", label: mine, time: 1800000000}
      loop: [rehearsed, draining, started]
      register: begun
    - fleetops.vllm.health:
      register: health
    - fleetops.vllm.release: {state: "{{ item }}", release: "{{ staged.release }}", label: mine, time: 1800000000,
                              as_of: 1800000000}
      loop: [verified, in_service, earlier, last_good]
      register: ended
    - fleetops.vllm.status_info:
      register: status
    - fleetops.vllm.release: {state: absent}
      register: removed
    - ansible.builtin.copy:
        content: "{{ ([probe, staged, health, status, removed] + begun.results + ended.results) | to_json }}"
        dest: "{{ results }}"
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return released.checkout(tmp_path_factory.mktemp("released"))


def keys(value, path=""):
    """The path of every key."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {
        key for name, item in items if name != "invocation" for key in (f"{path}/{name}", *keys(item, f"{path}/{name}"))
    }


def pids(fleet):
    return [host.debug()["pid"] for host in fleet.hosts.values()]


@pytest.mark.slow
def test_nothing_restarts_and_status_verify_rollback_and_remove_work(fleet_of, old):
    fleet = fleet_of(2)
    vendors = [snapshot(host.site) for host in fleet.hosts.values()]
    first = {
        "vllm_packs": [release_pack(fleet.folder / "1" / "release")],
        "vllm_api_key": "s3cret-key",
        "vllm_batch_size": 2,
    }
    second = {
        **first,
        "vllm_packs": [release_pack(fleet.folder / "2" / "release", version="2", kernels=[KERNEL], checks=[CHECK])],
        "vllm_args": {"max_model_len": 9, "rope_scaling": {"b": 1, "a": 2}},
        "vllm_checks": ["default", {**CHECK, "name": "also"}],
        "vllm_forbid_log": ["never"],
    }
    fleet.checkout = old
    before = [fleet.run("deploy", **first), fleet.run("deploy", **second), fleet.run("status")]
    assert [run.status for run in before] == [0, 0, 0], before[1].output
    started = pids(fleet)

    fleet.checkout = ROOT
    again, status = fleet.run("deploy", **second), fleet.run("status")
    assert (set(again.results.values()), pids(fleet)) == ({"unchanged"}, started), again.output
    assert (status.status, keys(before[2].data) - keys(status.data)) == (0, set()), status.output
    assert set(fleet.run("verify", **second).results.values()) == {"verified"}
    fewer = fleet.run("deploy", **{**second, "vllm_checks": ["models"]})
    assert (fewer.status, pids(fleet)) == (0, started), fewer.output
    node = fleet.hosts["node1"]  # its launcher is the old one, and reads a state that today's collection has written
    assert (node.launcher("stop").returncode, node.launcher("start").returncode) == (0, 0)
    wait_for(node.listens)

    back = fleet.run("rollback", **first)
    assert set(back.results.values()) == {"restored"}, back.output
    assert [node["release"] for node in back.data["nodes"].values()] == [
        node["release"] for node in before[0].data["nodes"].values()
    ]
    assert keys(before[1].data) - keys(back.data) == set()
    assert set(fleet.run("remove").results.values()) == {"removed"}
    assert not any(host.state.exists() or host.listens() for host in fleet.hosts.values())
    assert [snapshot(host.site) for host in fleet.hosts.values()] == vendors


@pytest.mark.slow
def test_a_users_own_rollout_gets_every_result_key_that_it_got(tmp_path, old):
    found = []
    for name, checkout in (("old", old), ("new", ROOT)):
        fleet = Fleet(tmp_path / name, 1)
        fleet.checkout = checkout
        (fleet.folder / "own.yml").write_text(OWN_ROLLOUT)
        try:
            pack = release_pack(fleet.folder / "release")
            run = fleet.run(fleet.folder / "own", vllm_packs=[pack], results=str(fleet.folder / "results"))
        finally:
            fleet.stop()
        assert run.status == 0, run.output
        found.append([keys(result) for result in json.loads((fleet.folder / "results").read_text())])
    assert [before - now for before, now in zip(*found)] == [set()] * 12


def documented(file, name):
    return yaml.safe_load(re.search(rf'^{name} = r"""(.*?)"""', file.read_text(), re.S | re.M)[1])


def options_of(checkout, module):
    text = (checkout / "plugins/doc_fragments/options.py").read_text()
    fragments = {name.lower(): yaml.safe_load(body) for name, body in re.findall(r'(\w+) = r"""(.*?)"""', text, re.S)}
    docs = documented(checkout / "plugins/modules" / module, "DOCUMENTATION")
    names = [(name.split(".")[3:] or ["documentation"])[0] for name in docs.get("extends_documentation_fragment", [])]
    return {name: option for part in (*map(fragments.get, names), docs) for name, option in part["options"].items()}


def breaks(before, now, where):
    """What a caller of `before` would trip on. It serves options and results alike."""
    for name, was in before.items():
        if name not in now:
            yield f"{where} {name} is gone"
            continue
        keys = ("default",) if now[name].get("type") == "raw" else ("type", "default")  # raw takes any type
        yield from (f"{where} {name} has another {key}" for key in keys if was.get(key) != now[name].get(key))
        if set(was.get("choices", [])) - set(now[name].get("choices", was.get("choices", []))):
            yield f"{where} {name} has lost a choice"
        for key in ("suboptions", "contains"):
            yield from breaks(was.get(key, {}), now[name].get(key, {}), f"{where} {name}")


NEW_DEFAULTS = ("vllm_drain_timeout", "vllm_max_slowdown")  # each has its step in the changelog


def test_every_playbook_variable_module_option_and_result_is_still_there(old):
    playbooks = [file for folder in (".", "playbooks", "awx/playbooks") for file in (old / folder).glob("*.yml")]
    gone = [str(file) for file in playbooks if not (ROOT / file.relative_to(old)).exists()]
    for file in old.glob("roles/*/meta/argument_specs.yml"):
        before, role = yaml.safe_load(file.read_text())["argument_specs"], ROOT / "roles" / file.parts[-3]
        now = {name: variables.specs()[name] for name in yaml.safe_load((role / "defaults/main.yml").read_text())}
        for entry, spec in before.items():
            gone += [] if (role / "tasks" / f"{entry}.yml").exists() else [f"{role.name} {entry}"]
            kept = {name: option for name, option in spec["options"].items() if name not in NEW_DEFAULTS}
            gone += [*breaks(kept, now, f"{role.name} {entry}"), *(spec["options"].keys() - now.keys())]
    modules = [file.name for file in old.glob("plugins/modules/*.py")]
    for module in modules:
        before, now = options_of(old, module), options_of(ROOT, module)
        gone += breaks(before, now, module)
        gone += (name for name in now if now[name].get("required") and not before.get(name, {}).get("required"))
        gone += breaks(*(documented(each / "plugins/modules" / module, "RETURN") for each in (old, ROOT)), module)
    assert (gone, len(modules)) == ([], 8)
