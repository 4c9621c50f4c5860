"""Each template's playbook with its survey's answers, through ansible-runner, from a fresh clone."""

import json
import urllib.error

import pytest

from tests.support import clones
from tests.support.awx_jobs import Controller, survey
from tests.support.fleet import Fleet
from tests.support.pack_files import commit_all, git, write_files, write_pack

pytestmark = pytest.mark.slow
WORKFLOW = "vLLM approved deploy"
START = "Drain, stop, commit, start and verify"
KEY = "k3y-{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = clones.clone(tmp_path_factory.mktemp("project"))
    write_pack(project / "packs" / "ours", [{"copy": {"src": "ours.py", "dest": "vllm/ours.py"}}])
    commit_all(project)
    return project


@pytest.fixture
def payload(tmp_path):
    commit_all(write_files(tmp_path / "payload", {"ours.py": "VERSION = 1\n"}))
    return tmp_path / "payload"


@pytest.fixture
def awx_of(tmp_path, project, payload):
    fleets = []

    def make(count):
        fleets.append(Fleet(tmp_path, count))
        awx = Controller(tmp_path, project, fleets[-1])
        awx.variables["vllm_packs"] = [{"path": "packs/ours", "payload": {"git": payload.as_uri(), "ref": "main"}}]
        return awx

    yield make
    for fleet in fleets:
        fleet.stop()


def served(host):
    return (host.site / "vllm" / "ours.py").read_text()


def test_deploy_status_verify_and_rollback(awx_of, payload):
    awx = awx_of(1)
    awx.api_key = KEY
    awx.variables["vllm_label"] = "from-inventory"
    (host,) = awx.fleet.hosts.values()

    first = awx.launch("vLLM deploy")
    assert (first.status, first.results) == ("successful", {"node1": "deployed"}), first.output
    assert first.artifacts["vllm"]["label"] == "from-inventory"
    assert json.loads((host.state / "secrets.json").read_text()) == {"VLLM_API_KEY": KEY}
    assert "k3y" not in json.dumps(first.events)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        host.http("/v1/models")

    git(payload, "switch", "--quiet", "--create", "1.10")
    commit_all(write_files(payload, {"ours.py": "VERSION = 2\n"}))
    rehearsed = awx.launch("vLLM deploy", payload_ref="refs/heads/1.10", rehearse_only="true")
    assert (rehearsed.results, rehearsed.hosts(START)) == ({"node1": "rehearsed"}, []), rehearsed.output
    second = awx.launch("vLLM deploy", payload_ref=" 1.10 ", label="2", batch_size="50%", failure_budget="0")
    assert (second.status, second.artifacts["vllm"]["label"], served(host)) == ("successful", "2", "VERSION = 2\n")

    verified = awx.launch("vLLM verify", checks="models, api_key")
    assert verified.status == "successful", verified.output
    assert ": models, api_key" in verified.nodes["node1"]["summary"]

    back = awx.launch("vLLM rollback", rollback_to="from-inventory")
    assert (back.status, back.results, served(host)) == ("successful", {"node1": "restored"}, "VERSION = 1\n")
    assert back.nodes["node1"]["release"] == first.nodes["node1"]["release"]

    (host.site / "vllm" / "ours.py").write_text("edited\n")
    (schedule,) = awx.templates["vLLM status"]["related"]["schedules"]
    drift = awx.run("vLLM status", schedule["extra_data"])
    assert (drift.status, drift.artifacts["vllm"]["failed"]) == ("failed", ["node1"]), drift.output
    assert [event["host"] for event in drift.of_kind("runner_on_failed")] == ["node1"]
    shown = awx.launch("vLLM status", fail_on_drift="false")
    assert shown.status == "successful", shown.output
    assert [file["path"] for file in shown.nodes["node1"]["status"]["drift"]] == [str(host.site / "vllm" / "ours.py")]


@pytest.mark.long
def test_stop_start_restart_and_their_history(awx_of, project):
    awx, reason = awx_of(1), "driver: {{ 7 * 7 }}"
    awx.launch("vLLM deploy")
    stop = awx.launch("vLLM stop", reason=reason)
    assert (stop.status, stop.results) == ("successful", {"node1": "stopped"}), stop.output
    assert awx.launch("vLLM start").results == {"node1": "started"}
    assert awx.launch("vLLM restart").results == {"node1": "restarted"}
    runs = awx.launch("vLLM history").artifacts["vllm"]["history"]
    assert [(run["verb"], run["reason"]) for run in runs] == [
        ("deploy", ""),
        ("stop", reason),
        ("start", ""),
        ("restart", ""),
    ]
    assert {run["commit"] for run in runs} == {clones.head(project)[:12]}


def test_the_workflow_deploys_the_commit_that_was_checked(awx_of, payload, project):
    awx = awx_of(2)
    check, approval, deploy = awx.workflow(WORKFLOW)
    assert "create_approval_template" in approval["related"]
    answers = survey(awx.templates[WORKFLOW], label="approved")
    checked_commit = clones.head(payload)
    git(payload, "switch", "--quiet", "--create", "1.10")
    awx.variables["vllm_packs"][0]["payload"]["ref"] = "1.10"

    checked = awx.run(check["unified_job_template"]["name"], answers)
    assert (checked.status, set(checked.results.values())) == ("successful", {"would change"}), checked.output
    assert "+VERSION = 1" in checked.output and checked_commit[:12] in checked.nodes["node1"]["summary"]
    assert not any(host.state.exists() for host in awx.fleet.hosts.values())

    commit_all(write_files(payload, {"ours.py": "UNAPPROVED = 1\n"}))
    deployed = awx.run(deploy["unified_job_template"]["name"], {**checked.artifacts, **answers})
    assert (deployed.status, deployed.hosts(START)) == ("successful", ["node1", "node2"]), deployed.output
    for name, host in awx.fleet.hosts.items():
        assert served(host) == "VERSION = 1\n"
        assert deployed.nodes[name]["payloads"] == [{"git": payload.as_uri(), "ref": "1.10", "commit": checked_commit}]

    commit_all(project)
    late = awx.run(deploy["unified_job_template"]["name"], {**checked.artifacts, **answers})
    assert (late.status, late.hosts("Probe the node, and stage the release")) == ("failed", [])
    assert clones.head(project) in late.output and "Launch the workflow again" in late.output


@pytest.mark.parametrize(
    ("template", "answers", "message"),
    [
        ("vLLM deploy as checked", {}, "No check job ran"),
        ("vLLM check", {}, "without approval"),
        ("vLLM deploy", {"payload_ref": "1.10"}, "arrived as the value 1.1,"),
    ],
)
def test_a_job_that_could_deploy_the_wrong_thing_ends_in_its_first_play(awx_of, template, answers, message):
    awx = awx_of(2)
    job = awx.run(template, survey(awx.templates[template], **answers), job_type="run")
    assert job.status == "failed" and message in job.output
    assert len(job.of_kind("playbook_on_play_start")) == 1
