"""Whatever file a server reads at its start, a change in it reaches the server."""

import json
import os
import pwd
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._model import shelf
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import models
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import transfer

from tests.integration.serving.test_model_source import failure, fleet_for, hub, origin, server  # noqa: F401
from tests.integration.serving.test_runtimes import house, stripped  # noqa: F401
from tests.integration.serving.test_stored_state import pids
from tests.support import certificates, released
from tests.support.fleet import ROOT, release_pack
from tests.support.pack_files import write_files
from tests.support.played_fleet import PlayedFleet
from tests.support.simulated_fleet import SimulatedFleet
from tests.unit.module_utils._model.test_files import BASE, HF, MISTRAL, WHOLE, index

pytestmark = pytest.mark.slow

CURRENT = {"vllm/model_executor/model_loader/default_loader.py": 'if load_format == "hf": ...'}


@pytest.fixture
def one(fleet_of):
    fleet = fleet_of(1, SimulatedFleet)
    fleet.node = fleet.hosts["node1"]
    return fleet


def result(run):
    return run.results["node1"]


def release(fleet):
    slot = fleet.slot("node1")
    return slot.release(slot.service.release)


def served(host):
    folder = Path(server(host)["model"])
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("file", "args", "said"),
    [
        ("model/audio/model.safetensors", lambda top: {}, "has other files"),
        ("plugin.py", lambda top: {"reasoning_parser_plugin": f"{top}/plugin.py"}, "plugin has other files"),
        ("own/a/b", lambda top: {"additional_config": {"table": f"{top}/own"}}, "config has other files"),
    ],
)
def test_a_changed_file_is_a_new_release_and_a_rollback_needs_the_old_one(one, file, args, said):
    options = {"vllm_args": {**args(one.node.folder), "download_dir": f"{one.node.folder}/hub"}}
    write_files(one.node.folder, {file: "one"})
    one.deploy(1, **options)
    write_files(one.node.folder, {file: "one", "hub/new": ""})
    assert result(one.deploy(1, **options)) == "unchanged"
    write_files(one.node.folder, {file: "two"})
    run = one.deploy(1, **options)
    assert (result(run), said in "\n".join(run.lines), len(one.starts)) == ("deployed", True, 2)
    assert "has changed or is gone" in failure(one.play("rollback"))
    write_files(one.node.folder, {file: "one"})
    assert result(one.play("rollback")) == "restored"


def test_the_last_further_file_can_go_and_the_id_outlives_earlier_records(one):
    head = write_files(one.node.model, {}) / "head.npz"
    for change in (lambda: None, head.touch, head.unlink, head.touch):
        change()
        assert [result(one.deploy(1, vllm_keep_releases=1)) for _ in range(2)] == ["deployed", "unchanged"]


def test_a_missing_file_is_refused_unless_a_pack_brings_it(one):
    one.deploy(1)
    for path, dest in ((one.node.site / "vllm/own.py", "vllm/own.py"), (one.node.model / "own.py", "model:own.py")):
        options, starts = {"vllm_args": {"reasoning_parser_plugin": str(path)}}, len(one.starts)
        assert f"names {path}, which is no file" in failure(one.deploy(1, **options))
        assert len(one.starts) == starts
        pack = release_pack(one.folder / dest[:4] / "release", steps=[{"copy": {"content": "", "dest": dest}}])
        assert [result(one.play("deploy", vllm_packs=[pack], **options)) for _ in range(2)] == ["deployed", "unchanged"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("user", [pwd.getpwuid(65534).pw_name, "not-made-yet"])
def test_what_the_servers_account_cannot_read_is_refused(one, user):
    one.deploy(1, vllm_args=certificates.issue(one.folder / "tls"))
    (one.folder / "tls").chmod(0o700)
    found = release(one)
    with pytest.raises(FleetError, match=f"account {user} cannot read {one.folder}/tls/key.pem"):
        models.refuse_unusable(replace(found, server=replace(found.server, user=user)), is_to_start=True)


def test_a_renewed_certificate_restarts_the_same_release_and_outlasts_a_rollback(one):
    tls = one.node.model / "tls"
    options = {"vllm_args": certificates.issue(tls)}
    one.deploy(1, vllm_label="first", **options)
    one.deploy(2, **options)
    before = release(one).id
    certificates.issue(tls)
    run = one.deploy(2, **options)
    assert (run.failed, len(one.starts), release(one).id) == ([], 3, before)
    assert "certificate or key file changed" in "\n".join(run.lines + run.report)
    (tls / "cert.pem").touch()
    assert result(one.deploy(2, **options)) == "unchanged"

    certificates.issue(tls)
    newest = (tls / "cert.pem").read_text()
    assert "vllm_rollback_to=first" in failure(one.play("rollback"))
    run = one.play("rollback", vllm_rollback_to="first")
    assert (result(run), (tls / "cert.pem").read_text()) == ("restored", newest), run.report
    assert result(one.deploy(1, **options)) == "unchanged"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tls: (tls / "key.pem").unlink(), "key.pem, which is no file"),
        (lambda tls: shutil.copy(certificates.issue(tls / "other")["ssl_keyfile"], tls), "and its own key"),
        (lambda tls: (tls / "ca.pem").write_text("half"), "ca.pem cannot be loaded"),
    ],
)
def test_a_certificate_that_cannot_work_is_refused_before_the_stop(one, spoil, message):
    options = {"vllm_args": certificates.issue(one.folder / "tls")}
    one.deploy(1, **options)
    spoil(one.folder / "tls")
    assert (message in failure(one.deploy(1, **options)), len(one.starts)) == (True, 1)


def test_the_numbers_digests_change_only_with_their_own_files(one):
    one.deploy(1)
    for name, content, kinds in (
        ("generation_config.json", "{}", []),
        ("tokenizer_config.json", '{"chat_template": ""}', []),
        ("config.json", '{"transformers_version": "9"}', []),
        ("config.json", '{"rope_theta": 9}', ["config"]),
        ("tokenizer.json", "[]", ["tokenizer"]),
        ("audio/model.safetensors", "new", ["weights"]),
        ("modeling.py", "", ["code"]),
    ):
        before = release(one)
        write_files(one.node.model, {name: content})
        assert result(one.deploy(1)) == "deployed"
        assert [kind for kind, digest in release(one).numbers.items() if before.numbers[kind] != digest] == kinds


def test_a_dangling_link_to_a_second_format_deploys(one):
    (one.node.model / "model.pt").symlink_to("gone")
    assert result(one.deploy(1, vllm_preflight=True)) == "deployed"


@pytest.mark.parametrize("from_hub", [False, True])
def test_a_source_brings_all_that_is_used_and_says_what_is_not(fleet_for, origin, hub, from_hub):  # noqa: F811
    files = {**BASE, "pytorch_model.bin": "weights!", "head.pt": "head", "audio/model.safetensors": "audio"}
    more = {"README.md": "card", "checkpoint-1/a": "a", "big.npz": "data", "original/keep": "kept"}
    shutil.rmtree(origin)
    write_files(origin, {**files, **more})
    hub.push({**files, **more})
    fleet, source = fleet_for(2), hub.source if from_hub else {"controller": str(origin)}
    run = fleet.bring({**source, "include": "original/keep", "exclude": ["*.npz"]})
    assert (run.failed, served(fleet.hosts["node2"])) == ([], {*files, "original/keep"})
    assert [line.partition("left out ")[2] for line in run.lines if "left out" in line] == [
        "(a trainer's): checkpoint-1/",
        "(another format of the weights): the rest of original/",
        "(documentation): README.md",
        "(excluded): big.npz",
    ]
    assert "Give a list of names" in failure(fleet.bring({**source, "include": [1]}))


@pytest.mark.parametrize("from_hub", [False, True])
def test_each_node_gets_the_format_that_its_vllm_loads(fleet_for, origin, hub, from_hub):  # noqa: F811
    files = {**BASE, HF: WHOLE.decode(), MISTRAL: WHOLE.decode().replace("1234", "4321"), **index(HF, HF)}
    write_files(origin, files)
    hub.push(files)
    fleet = fleet_for(2)
    write_files(fleet.hosts["node2"].site, CURRENT)
    run = fleet.bring(hub.source if from_hub else None, vllm_preflight=True)
    assert (run.failed, [served(host) & {HF, MISTRAL} for host in fleet.hosts.values()]) == ([], [{HF}, {MISTRAL}])


def test_the_vllm_of_a_lock_chooses_the_format(fleet_of, origin, house, monkeypatch):  # noqa: F811
    monkeypatch.setattr(transfer, "LARGEST_PARCEL", 1 << 24)  # pip is sent too
    fleet = fleet_of(1, PlayedFleet)
    node = fleet.hosts["node1"]
    write_files(origin, {HF: WHOLE, MISTRAL: WHOLE, **index(HF, HF)})
    stripped(node)
    lock = house.lock(house.vllm("0.6.3"))
    options = {"vllm_model": None, "vllm_model_source": {"controller": str(origin)}, "vllm_runtime": lock}
    assert result(fleet.deploy(1, check_mode=True, **options)) == "would change"
    run = fleet.deploy(1, **options)
    assert result(run) == "deployed", run.report
    assert served(node) & {HF, MISTRAL} == {HF}


@pytest.mark.long
def test_a_fleet_from_when_fewer_files_counted_keeps_running_and_notices_from_then_on(fleet_of, tmp_path, monkeypatch):
    """node1 has its own model. node2's is brought, in the format that its vLLM does not prefer."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fleet = fleet_of(2)
    local, brought = fleet.hosts.values()
    further = {"head.pt": "head", "audio/model.safetensors": "one"}
    source = write_files(tmp_path / "source", {**BASE, HF: WHOLE, MISTRAL: WHOLE, **index(HF, HF), **further})
    write_files(local.model, further)
    write_files(brought.site, CURRENT)
    brought.variables = {"vllm_model": None, "vllm_model_source": {"controller": str(source)}}
    first, second = (
        {"vllm_packs": [release_pack(tmp_path / version / "release", version=version)], "vllm_batch_size": 2}
        for version in "12"
    )

    def results(*words, **variables):
        run = fleet.run(*words, **variables)
        assert run.status == 0, run.output
        return set(run.results.values())

    fleet.checkout = released.checkout(tmp_path / "released", released.SECOND)
    assert results("deploy", **first) == results("deploy", **second) == {"deployed"}
    fleet.checkout, started = ROOT, pids(fleet)
    assert (results("deploy", "--check", **second), results("deploy", **second)) == ({"unchanged"},) * 2
    assert pids(fleet) == started
    assert (results("rollback"), results("deploy", **first)) == ({"restored"}, {"unchanged"})

    for folder in (local.model, source):
        write_files(folder, {"audio/model.safetensors": "two"})
    assert results("deploy", **first) == {"deployed"}
    assert served(brought) >= {MISTRAL, *further}


@pytest.mark.parametrize(
    ("replaced", "said"),
    [(None, "release"), ("tls/ca.pem", "certificate"), ("plugin.py", "--tool-parser-plugin has other files")],
)
def test_files_that_no_record_knows_are_noted_and_only_one_newer_than_the_server_restarts(one, replaced, said):
    plugin = write_files(one.folder, {"plugin.py": ""}) / "plugin.py"
    options = {"vllm_args": {"tool_parser_plugin": str(plugin), **certificates.issue(one.folder / "tls")}}
    one.deploy(1, **options)
    for file in one.node.state.glob("releases/*.json"):  # as an earlier collection wrote them
        file.write_text(json.dumps({**json.loads(file.read_text()), "further_contents": None}))
    state = json.loads((one.node.state / "state.json").read_text())
    del state["service"]["credentials"]
    (one.node.state / "state.json").write_text(json.dumps({**state, "format": 1}))
    if replaced:
        (one.folder / replaced).write_text((one.folder / replaced).read_text() + "\n")
        os.utime(one.folder / replaced, (0, 0))  # as a copy that keeps its source's time
    run = one.deploy(1, **options)
    assert (run.failed, len(one.starts)) == ([], 1 + bool(replaced))
    assert said in run.summary("node1")
    (one.folder / "tls/ca.pem").touch()
    assert result(one.deploy(1, **options)) == "unchanged"
    plugin.write_text("new")
    assert result(one.deploy(1, **options)) == "deployed"


@pytest.mark.parametrize("change", ["head", "pack", "force"])
def test_a_copy_of_only_the_core_serves_until_the_next_release(fleet_for, origin, change):  # noqa: F811
    fleet = fleet_for(1)
    node = fleet.hosts["node1"]
    fleet.bring()
    for mark in (node.state / shelf.FOLDER).glob("*.whole"):  # as the collection once left it
        mark.unlink()
    write_files(origin, {"head.pt": "one"})
    assert [result(fleet.bring(check_mode=each)) for each in (True, False, False)] == ["unchanged"] * 3
    write_files(origin, {"head.pt": "two" if change == "head" else "one"})
    fleet.bring(version=1 + (change == "pack"), vllm_force_restart=change == "force")
    assert (len(fleet.starts), "head.pt" in served(node), result(fleet.play("rollback"))) == (2, True, "restored")


def test_a_file_that_is_added_to_a_source_is_noticed(fleet_for, origin):  # noqa: F811
    fleet = fleet_for(1)
    fleet.bring()
    write_files(origin, {"head.pt": "one"})
    assert (result(fleet.bring()), "head.pt" in served(fleet.hosts["node1"])) == ("deployed", True)
