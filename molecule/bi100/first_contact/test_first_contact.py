"""A node that a script has patched, with a server that was started by hand."""

import pytest

from tests.support import bi100_lab as node
from tests.support.pack_files import write_pack

NOT_GIVEN = {"vllm_legacy_stop": "", "vllm_legacy_start": ""}


@pytest.fixture(scope="module", autouse=True)
def patched_by_hand():
    node.write_payload()
    node.install_image(["ixsmi", "clang++"])
    node.run_the_script()
    node.ssh("/opt/node/start")


@pytest.mark.parametrize("variables", [{**NOT_GIVEN, "vllm_originals": ""}, NOT_GIVEN], ids=["nothing", "originals"])
def test_the_refusal_says_what_to_supply_and_changes_nothing(variables):
    pid = node.server()["pid"]
    run = node.playbook("deploy", **variables)
    assert run.status != 0
    failure = run.data["nodes"][node.NODE]["failure"]
    assert [name for name in variables if name not in failure] == [], failure
    assert node.installed_files() == node.as_found()
    assert node.server()["pid"] == pid


def test_check_mode_predicts_the_adoption_and_leaves_nothing():
    """The refused deploy before it has kept the model's hashes, and nothing else."""
    run = node.playbook("deploy", "--check")
    assert run.status == 0, run.output
    found = node.ssh("find /var/lib /usr/local -path '/var/lib/vllm-fleet/*' -o -name '.fleetops-vllm*'")
    assert set(found.split()) <= {b"/var/lib/vllm-fleet/model-hashes.json"}


def test_a_failed_first_deploy_returns_to_the_node_as_found_and_serving(tmp_path):
    pid = node.server()["pid"]
    nonsense = write_pack(tmp_path / "nonsense", [{"copy": {"content": "nonsense", "dest": "vllm/faults.txt"}}])
    script = {"name": "bi100_script", "payload": str(node.PAYLOAD)}

    run = node.playbook("deploy", vllm_packs=[script, "honor_host", str(nonsense)])

    assert run.status != 0
    assert run.results == {node.NODE: "rolled back"}, run.output
    assert "known_answer" in run.output
    assert node.installed_files() == node.as_found()
    assert "by-hand" in node.server()["argv"]
    assert node.server()["pid"] != pid
