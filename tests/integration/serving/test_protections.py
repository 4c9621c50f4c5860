"""What a missing, mistyped or misplaced variable must not cost: a key, a secret, a pack or the user's files."""

import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import migration
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import secrets
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.fleet import FAKE_VLLM, release_pack, wait_for
from tests.support.pack_files import write_files
from tests.support.patch_node import snapshot
from tests.support.played_fleet import PlayedFleet
from tests.support.simulated_fleet import SimulatedFleet


@pytest.mark.parametrize(
    "name",
    [
        "logs/app.log",
        "run/app.pid",
        "home/ann/notes",
        "kernels/mine.cu",
        "wheels/a.whl",
        "releases/20240101120000.tar.gz",
        "fleet-models/mine/a",
        "secrets.json",
    ],
)
def test_a_state_folder_in_use_is_refused_before_any_write(fleet_of, name):
    fleet = fleet_of(1, SimulatedFleet)
    folder = write_files(fleet.hosts["node1"].state, {name: "mine"})
    before = snapshot(folder)
    for run in (fleet.deploy(1), fleet.play("remove")):
        assert run.results == {"node1": "failed"}
        assert f"is in use: it has {name.partition('/')[0]}," in run.summary("node1")
    assert snapshot(folder) == before


def test_remove_leaves_what_the_user_keeps_in_the_state_folder(fleet_of):
    fleet = fleet_of(1, SimulatedFleet)
    folder = write_files(fleet.hosts["node1"].state, {"models/a": "mine"})
    assert fleet.deploy(1).results == {"node1": "deployed"}
    write_files(folder, {"logs/app.log": "mine", "logs/server.log": "ours", "kernels/mine.cu": "mine"})
    assert fleet.play("remove").results == {"node1": "removed"}
    left = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    assert left == ["kernels/mine.cu", "logs/app.log", "models/a"]


@pytest.mark.slow
def test_a_key_is_taken_away_only_on_request(fleet_of):
    fleet = fleet_of(1, PlayedFleet)
    fleet.deploy(1, vllm_allow_unauthenticated=True)
    assert fleet.deploy(2, vllm_api_key="the-key").results == {"node1": "deployed"}
    for run in (fleet.play("rollback"), fleet.deploy(3, vllm_api_key=""), fleet.deploy(2, vllm_api_key=[])):
        assert "The server has a key, and vllm_api_key is unset" in run.summary("node1")
    assert fleet.hosts["node1"].debug()["env"]["VLLM_API_KEY"] == "the-key"
    assert fleet.play("rollback", vllm_allow_unauthenticated=True).results == {"node1": "restored"}
    assert fleet.hosts["node1"].http("/v1/models")


@pytest.mark.parametrize("given", [["a-key", ""], ["a-key", None], '["a", "b"]', {"a": "b"}, True, 1.10])
def test_a_key_that_is_none_is_refused(given):
    with pytest.raises(secrets.FleetError, match=r"^vllm_api_key "):
        secrets.seal({"api_key": given})


def test_a_secret_in_the_plain_environment_reaches_the_server_and_no_record(fleet_of):
    fleet = fleet_of(1, SimulatedFleet)
    node, hidden = fleet.hosts["node1"], {"HF_TOKEN": "hf_first", "HF_ENDPOINT": "https://t0ken-of-mine@hub.example"}
    release = fleet.deploy(1, vllm_env={**node.env, **hidden}).data["nodes"]["node1"]["release"]
    assert fleet.servers["node1"].secrets == hidden
    holders = {path.name for path in node.state.rglob("*") if path.is_file() and b"t0ken-of" in path.read_bytes()}
    assert holders == {"secrets.json"}
    rotated = fleet.deploy(1, vllm_env={**node.env, **hidden, "HF_TOKEN": "hf_second"})
    assert rotated.data["nodes"]["node1"]["release"] == release
    assert fleet.servers["node1"].secrets["HF_TOKEN"] == "hf_second"


def test_a_stored_release_with_a_secret_is_closed_to_other_users(tmp_path):
    records = {"a.json": {"env": {"HF_TOKEN": "hf_old"}}, "b.json": {"env": {"HF_HOME": "/hub"}}}
    write_files(tmp_path / "releases", {"c.json": "{", **{name: json.dumps(each) for name, each in records.items()}})
    before = os.stat(tmp_path / "releases" / "b.json").st_mode
    migration.close_records(Store(str(tmp_path)), None)
    assert stat.S_IMODE(os.stat(tmp_path / "releases" / "a.json").st_mode) == 0o400
    assert os.stat(tmp_path / "releases" / "b.json").st_mode == before


@pytest.mark.slow
def test_packs_may_be_left_out_unless_the_node_has_some(fleet_of):
    fleet = fleet_of(1, PlayedFleet)
    assert fleet.play("deploy").results == {"node1": "deployed"}
    fleet.deploy(1)
    assert "vllm_packs is not set, and the node's release has packs" in fleet.play("deploy").summary("node1")
    assert fleet.version_on_disk("node1") == "1"
    assert fleet.play("deploy", vllm_packs=[]).results == {"node1": "deployed"}


@pytest.mark.slow
def test_a_mistyped_state_folder_beside_the_install_names_the_one_that_has_the_port(fleet_of, tmp_path):
    fleet = fleet_of(1, PlayedFleet)
    fleet.deploy(1, vllm_install="beside")
    mistyped = {"vllm_state_dir": str(tmp_path / "stat"), "vllm_install": "beside"}
    for playbook in ("remove", "status", "rollback", "deploy"):
        run = fleet.play(playbook, **mistyped)
        assert f"belongs to the state folder {fleet.hosts['node1'].state}." in run.data["nodes"]["node1"]["failure"]
    assert fleet.play("remove", **mistyped, vllm_port=1).results == {"node1": "unchanged"}


@pytest.mark.slow
def test_a_server_whose_package_was_upgraded_under_it_is_stopped_only_by_force(single):
    site = single.node.site
    shutil.move(site / "vllm-0.6.3.dist-info", site / "vllm-0.6.4.dist-info")
    (site / "vllm-0.6.4.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.6.4\n")
    shutil.rmtree(site / "vllm")
    shutil.copytree(FAKE_VLLM / "vllm", site / "vllm")
    pid, run = single.node.debug()["pid"], single.deploy(2, "crash")
    assert "could not be started again after a failure" in run.summary("node1")
    assert single.node.debug()["pid"] == pid
    assert single.deploy(2, vllm_force_restart=True).results == {"node1": "deployed"}


@pytest.mark.slow
def test_the_report_counts_what_the_drain_timeout_cut_also_when_the_release_fails(single):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(single.node.http, "/v1/completions", {"max_tokens": 20, "seconds_per_token": 30})
        wait_for(lambda: single.node.http("/metrics").endswith(" 1\n"))
        run = single.deploy(2, "crash", vllm_drain_timeout=0.3)
        assert answer.exception()
    assert run.summary("node1").endswith("stop cut 1 request, because vllm_drain_timeout is 0.3 s")


@pytest.mark.slow
def test_every_key_of_a_list_is_taken(single):
    assert single.deploy(1, vllm_api_key=["first-key", "second-key"]).results == {"node1": "deployed"}
    assert single.node.http("/v1/models", key="first-key") == single.node.http("/v1/models", key="second-key")
    with pytest.raises(HTTPError):
        single.node.http("/v1/models")


@pytest.mark.slow
def test_ansible_says_a_wrong_variable_in_one_line_and_the_role_has_a_canary(fleet_of, tmp_path):
    fleet = fleet_of(2)
    run = fleet.run("deploy", vllm_port="eighty")
    assert run.data["nodes"]["node1"]["failure"] == 'vllm_port is "eighty". Give a whole number from 1 to 65535.'
    assert len(run.output.splitlines()) < 70
    (tmp_path / "own.yml").write_text("- {hosts: all, gather_facts: false, roles: [fleetops.vllm.vllm_server]}\n")
    run = fleet.run(tmp_path / "own", vllm_apikey="k")
    assert run.data["nodes"]["node2"]["failure"].startswith(
        "vllm_apikey is no variable of fleetops.vllm. Write vllm_api_key"
    )
    run = fleet.run(tmp_path / "own", vllm_packs=[release_pack(tmp_path / "bad", "crash")], vllm_version="mine")
    assert run.results == {"node1": "stopped", "node2": "held"}


@pytest.mark.slow
def test_a_first_deploy_fails_if_log_probabilities_break_the_server(fleet_of):
    run = fleet_of(1, PlayedFleet).deploy(1, "thinks no_logprobs=500")
    assert run.results == {"node1": "stopped"} and "'log-probabilities' failed" in run.summary("node1")


def test_a_secret_leaves_the_record_of_a_running_release_and_can_then_be_taken_away(fleet_of):
    fleet = fleet_of(1, SimulatedFleet)
    node, token = fleet.hosts["node1"], {"HF_TOKEN": "hf_first"}
    fleet.deploy(1)
    for file in node.state.glob("releases/*.json"):  # as an earlier collection wrote them
        record = json.loads(file.read_text())
        file.write_text(json.dumps({**record, "env": {**record["env"], **token}}))
    assert fleet.deploy(1, vllm_env={**node.env, **token}).results == {"node1": "unchanged"}
    holders = {path.name for path in node.state.glob(f"releases/{node.service()['release']}*")}
    assert holders and not any("hf_first" in (node.state / "releases" / name).read_text() for name in holders)
    assert json.loads((node.state / "secrets.json").read_text()) == token
    assert fleet.deploy(1).results == {"node1": "deployed"}
    assert fleet.servers["node1"].secrets == {}
