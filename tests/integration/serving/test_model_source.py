"""`vllm_model_source`: real files, huggingface_hub and rsync, mostly under simulated servers."""

import contextlib
import os
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._model import shelf
from ansible_collections.fleetops.vllm.plugins.plugin_utils._base import board
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import transfer

from tests.support.fleet import release_pack, wait_for
from tests.support.hub import NAME, Hub
from tests.support.pack_files import sha, write_files
from tests.support.simulated_fleet import SimulatedFleet

pytestmark = pytest.mark.slow

ONE, TWO = "pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"
LOADED = {"config.json": "{}", "tokenizer.json": "[]", "added.txt": "", ONE: "one " * 600, TWO: "two " * 600}
FILES = {**LOADED, "README.md": "card", "training_args.bin": "arguments", "onnx/model.onnx": "other"}
PEERS = {"vllm_model_peers": True, "vllm_model_peer_address": "127.0.0.1"}
needs_rsync = pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")


@pytest.fixture
def origin(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(transfer, "LARGEST_PARCEL", 1000)
    return write_files(tmp_path / "origin", FILES)


@pytest.fixture
def hub(origin, tmp_path, monkeypatch):
    server = Hub()
    for name in ("HF_TOKEN", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.setenv(name, "" if name == "HF_TOKEN" else "1")
    from huggingface_hub import constants

    default = f"{server.endpoint}/default"  # no request leaves this machine, and one that ignores `endpoint` fails
    for name, value in {
        "HF_HUB_CACHE": f"{tmp_path}/hub",
        "HF_TOKEN_PATH": f"{tmp_path}/token",
        "ENDPOINT": default,
        "HUGGINGFACE_CO_URL_TEMPLATE": default + "/{repo_id}/resolve/{revision}/{filename}",
    }.items():
        monkeypatch.setattr(constants, name, value)
    server.push(FILES)
    server.source = {"hub": NAME, "endpoint": server.endpoint}
    yield server
    server.stop()


@pytest.fixture
def fleet_for(fleet_of, origin):
    def make(count):
        fleet = fleet_of(count, SimulatedFleet)
        fleet.orders, on_node = [], fleet.on_node

        def recording(host, module, args, check_mode):
            if "order" in args:
                order = {**args["order"], "pieces": pieces(args["order"])}
                fleet.orders.append((host, order))
                fleet.on_order(host, order)
            return on_node(host, module, args, check_mode)

        def bring(source=None, version=1, faults="", **options):
            fleet.orders.clear()
            source = source or {"controller": str(origin)}
            return fleet.deploy(version, faults, **{"vllm_model": None, "vllm_model_source": source, **options})

        fleet.on_node, fleet.on_order, fleet.bring = recording, lambda host, order: None, bring
        return fleet

    return make


def pieces(order):
    """The size of each that the controller sends with it, by name."""
    if order["verb"] != "take":
        return {}
    with tarfile.open(order["parcel"]) as parcel:
        return {member.name: member.size for member in parcel}


def sent(fleet):
    """Bytes, by the controller."""
    return sum(sum(order["pieces"].values()) for _, order in fleet.orders)


def server(host):
    return host.service()["installed"]


def served(host):
    return {file.name: file.read_text() for file in Path(server(host)["model"]).iterdir()}


def stored(host):
    return {file.name for file in (host.state / shelf.FOLDER / "files").iterdir()}


def failure(run):
    assert run.failed, run.report
    return run.data["nodes"][run.failed[0]]["failure"]


def test_revisions_share_files_roll_back_without_a_transfer_and_go_with_their_last_release(fleet_for, origin):
    fleet = fleet_for(1)
    node = fleet.hosts["node1"]
    assert fleet.bring().results == {"node1": "deployed"}
    assert (served(node), server(node)["args"]) == (LOADED, {"served-model-name": str(origin)})
    assert (fleet.bring().results, sent(fleet)) == ({"node1": "unchanged"}, 0)

    write_files(origin, {TWO: "TWO " * 600})
    assert (fleet.bring().results, sent(fleet), served(node)[TWO][:3]) == ({"node1": "deployed"}, 2400, "TWO")
    fleet.orders.clear()
    assert (fleet.play("rollback").results, fleet.orders, served(node)) == ({"node1": "restored"}, [], LOADED)

    for version in (2, 3, 4):
        fleet.bring(version=version, vllm_keep_releases=2)
    assert stored(node) == {sha(text.encode()) for text in served(node).values()}
    for version in (5, 6, 7):
        fleet.deploy(version, vllm_keep_releases=2)
    assert stored(node) == set()
    assert fleet.play("remove").results == {"node1": "removed"}
    assert (node.state.exists(), (origin / ONE).exists(), (node.model / "config.json").exists()) == (False, True, True)


def test_a_bad_release_reverts_to_the_old_weights_and_the_next_try_sends_nothing(fleet_for, origin):
    fleet = fleet_for(1)
    fleet.bring()
    write_files(origin, {TWO: "TWO " * 600})
    assert (fleet.bring(version=2, faults="nonsense").failed, served(fleet.hosts["node1"])) == (["node1"], LOADED)
    assert (fleet.bring(version=3).results, sent(fleet)) == ({"node1": "deployed"}, 0)


def test_a_pack_can_change_a_file_of_the_copy(fleet_for, origin):
    fleet = fleet_for(1)
    pack = release_pack(fleet.folder / "release", steps=[{"copy": {"content": "new", "dest": "model:a.jinja"}}])
    variables = {"vllm_packs": [pack], "vllm_model": None, "vllm_model_source": {"controller": str(origin)}}
    assert [fleet.play("deploy", **variables).results["node1"] for _ in range(2)] == ["deployed", "unchanged"]
    argv = server(fleet.hosts["node1"])["argv"]
    view = Path(argv[argv.index("--model") + 1])
    assert ((view / "a.jinja").read_text(), (view / ONE).read_text()) == ("new", LOADED[ONE])


def test_a_model_that_is_one_file(fleet_for, origin):
    fleet = fleet_for(1)
    for version in (1, 2):
        assert fleet.bring({"controller": str(origin / ONE)}, version).results == {"node1": "deployed"}
        assert Path(server(fleet.hosts["node1"])["model"]).read_text() == LOADED[ONE]


def test_check_mode_says_what_is_lacking_and_writes_nothing(fleet_for):
    fleet = fleet_for(1)
    run = fleet.bring(check_mode=True, vllm_preflight=True)
    assert (run.failed, sent(fleet), fleet.hosts["node1"].state.exists()) == ([], 0, False)
    assert "the node lacks 0.0 MiB" in run.lines[0]
    fleet.bring()
    assert fleet.bring(check_mode=True).results == {"node1": "unchanged"}


def test_a_transfer_that_was_cut_goes_on_and_a_damaged_file_comes_again(fleet_for):
    fleet = fleet_for(1)
    node = fleet.hosts["node1"]
    fleet.deploy(1)
    fleet.on_order = lambda host, order: sent(fleet) > 2000 and fleet.drop_connection()
    assert "Connection reset" in failure(fleet.bring())
    assert len(fleet.starts) == 1
    fleet.on_order = lambda host, order: None
    assert (fleet.bring().failed, sent(fleet), served(node)) == ([], 2400 + 2400 + 4 - 2000, LOADED)

    damaged = Path(server(node)["model"], TWO).resolve()
    damaged.chmod(0o644)
    damaged.write_text("rot " * 600)
    assert (fleet.bring().failed, sent(fleet), served(node)) == ([], 2400, LOADED)


def test_many_small_files_take_as_many_calls_as_a_few_large_ones(fleet_for, origin, monkeypatch):
    monkeypatch.setattr(transfer, "LARGEST_PARCEL", 1 << 20)
    voices = {f"voice-{number}.pt": f"voice {number}" for number in range(300)}
    write_files(origin, voices)
    fleet = fleet_for(1)
    assert (fleet.bring().failed, served(fleet.hosts["node1"])) == ([], {**LOADED, **voices})
    assert [order["verb"] for _, order in fleet.orders] == ["want", "take"]


def test_a_long_transfer_says_at_which_file_it_is(fleet_for, monkeypatch):
    monkeypatch.setattr(transfer, "PROGRESS_SECONDS", 0)
    assert f"[node1] model: 0.0 MiB of 0.0 MiB, at file 4 of 5 ({TWO})" in fleet_for(1).bring().lines


def test_a_source_that_changes_on_the_way_is_refused(fleet_for, origin):
    fleet = fleet_for(1)
    fleet.on_order = lambda host, order: write_files(origin, {TWO: "half"})
    assert f"{TWO} arrived corrupt from the controller, twice" in failure(fleet.bring())


def test_too_little_disk_is_found_before_anything_is_sent(fleet_for, monkeypatch):
    fleet = fleet_for(1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=shelf.SPARE + 1000))
    assert "has 512 MiB free, and the model needs" in failure(fleet.bring())
    assert (sent(fleet), fleet.hosts["node1"].state.exists()) == (0, False)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"controller": "/gone"}, {}, "/gone does not exist at the source"),
        ({"controller": "relative"}, {}, "Give the whole path"),
        ({"hub": NAME, "controller": "/a"}, {}, "has hub, controller. Give"),
        ({"host": "node1"}, {}, "has host. Give"),
        ({"hub": NAME, "revision": 1234567}, {}, "revision: 1234567. Give a text"),
        (None, {"vllm_model": "/mine"}, "and so does vllm_model"),
        (None, {"vllm_command": "vllm serve /mine"}, "and so does vllm_command"),
        (None, {"vllm_command": "vllm serve --load-format mistral"}, "no weights that vLLM would load"),
    ],
)
def test_refusals_reach_only_a_nodes_history(fleet_for, source, options, message):
    fleet = fleet_for(1)
    assert message in failure(fleet.bring(source, **options))
    assert [what for __, what in fleet.events] == ["standing", "note"] and not fleet.hosts["node1"].state.exists()


def test_a_wrong_setting_reaches_no_node(fleet_for):
    fleet = fleet_for(1)
    assert "vllm_model_bandwidth is -1" in failure(fleet.bring(vllm_model_bandwidth=-1)) and not fleet.events


def test_all_workers_together_keep_to_the_limit(tmp_path, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(board, "run_folder", lambda: tmp_path)
    monkeypatch.setattr(
        board, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=lambda s: now.insert(0, now[0] + s))
    )
    with board.Board("a").paced("me", 30, 10), board.Board("a").paced("me", 20, 10):
        assert now[0] == 103
    assert now[0] == 105


def test_a_hub_sends_each_needed_file_once_and_a_commit_stays_put(fleet_for, hub, tmp_path):
    fleet, first = fleet_for(2), hub.branches["main"]
    run = fleet.bring(hub.source)
    assert (run.failed, sorted(hub.sent), f"is commit {first}" in run.lines[0]) == (
        [],
        sorted(filter(LOADED.get, LOADED)),
        True,
    )
    node = fleet.hosts["node2"]
    assert (served(node), server(node)["args"]) == (LOADED, {"served-model-name": NAME})

    hub.push({**FILES, TWO: "TWO " * 600})
    shutil.rmtree(tmp_path / "hub")  # as under AWX
    hub.sent.clear()
    assert set(fleet.bring({**hub.source, "revision": first}).results.values()) == {"unchanged"}
    assert set(fleet.bring(hub.source).results.values()) == {"deployed"}
    assert [name for name in hub.sent if name.endswith(".bin")] == [TWO]


def test_a_hub_keeps_to_the_limit_too(fleet_for, hub, monkeypatch):
    waits = []
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    monkeypatch.setattr(board.Board, "paced", lambda _, *pace: waits.append(pace) or contextlib.nullcontext())
    assert fleet_for(2).bring(hub.source, vllm_model_bandwidth=2).failed == []
    assert {limit for _, _, limit in waits} == {2 * 2**20}
    assert sum(size for sender, size, _ in waits if sender == "hub") == sum(len(FILES[name]) for name in hub.sent)


def test_a_library_that_cannot_keep_to_the_limit_is_refused(fleet_for, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    monkeypatch.setattr("huggingface_hub.HfApi.hf_hub_download", lambda self, repo_id, filename: None)
    assert "cannot keep to vllm_model_bandwidth" in failure(fleet_for(1).bring(hub.source, vllm_model_bandwidth=2))
    assert hub.sent == []


def test_what_can_go_wrong_on_a_hub_leaves_the_old_server(fleet_for, hub):
    fleet = fleet_for(1)
    fleet.deploy(1)
    hub.push({name: text for name, text in FILES.items() if name != TWO}, "partial")
    hub.push({**FILES, "../outside.json": "{}"}, "odd")
    for change, message in (
        ({"hub": "org/other"}, "has no model org/other"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"revision": "partial"}, f"lacks the weights that vLLM would load: {TWO}"),
        ({"revision": "odd"}, "files outside its folder"),
    ):
        assert message in failure(fleet.bring({**hub.source, **change}))
    hub.token, hub.spoilt = "s3cret", {ONE}
    assert f"{NAME} is gated" in failure(fleet.bring(hub.source))
    run = fleet.bring(hub.source, vllm_secret_env={"HF_TOKEN": "s3cret"})
    assert (f"{ONE} of {NAME} is corrupt" in failure(run), "s3cret" in str(run), len(fleet.starts)) == (True, False, 1)
    hub.spoilt = set()
    assert fleet.bring(hub.source, vllm_secret_env={"HF_TOKEN": "s3cret"}).failed == []


def senders(run):
    return [(line[1:6], line.partition(" from ")[2]) for line in run.lines if "receiving" in line]


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@needs_rsync
def test_nodes_pass_it_on_behind_a_password_that_ends_with_the_run(fleet_for, tmp_path):
    fleet, tried = fleet_for(3), []

    def without_the_password(host, order):
        if order["verb"] == "fetch":
            url = f"rsync://fleetops@127.0.0.1:{order['peer']['port']}/files/"
            env = {**os.environ, "RSYNC_PASSWORD": "wrong"}
            tried.append(
                (order["peer"]["port"], subprocess.run(["rsync", url], env=env, capture_output=True, check=False))
            )

    fleet.on_order = without_the_password
    run = fleet.bring(limit=["node1", "node2"], **PEERS)
    assert (run.failed, senders(run)) == ([], [("node1", "the controller"), ("node2", "node1")])
    run = fleet.bring(**PEERS)
    assert (sent(fleet), [served(host) for host in fleet.hosts.values()]) == (0, [LOADED] * 3)
    assert [b"auth failed" in finished.stderr for _, finished in tried] == [True] * 2
    wait_for(lambda: all(is_closed(port) for port, _ in tried))
    assert list(tmp_path.glob(f"*/state/{shelf.FOLDER}/offer")) == []


@needs_rsync
@pytest.mark.parametrize(("fault", "message"), [("dies", "rsync exited"), ("rots", f"Its {ONE} arrived corrupt")])
def test_a_peer_that_fails_is_given_up(fleet_for, fault, message):
    fleet = fleet_for(2)
    first = fleet.hosts["node1"].state / shelf.FOLDER
    file = first / "files" / sha(LOADED[ONE].encode())

    def spoil(host, order):
        if order["verb"] == "fetch" and fault == "dies":
            shutil.rmtree(first / "offer")
            wait_for(lambda: is_closed(order["peer"]["port"]))
        elif order["verb"] in ("fetch", "withdraw") and fault == "rots":  # and recovers
            file.chmod(0o644)
            file.write_text(file.read_text().swapcase())

    fleet.on_order = spoil
    run = fleet.bring(**PEERS)
    assert (run.failed, senders(run)[1:]) == ([], [("node2", "node1"), ("node2", "the controller")])
    assert (f"giving up on node1. {message}" in "\n".join(run.lines), served(fleet.hosts["node2"])) == (True, LOADED)


def test_ansible_brings_it_from_one_host(fleet_of, origin, tmp_path):
    fleet = fleet_of(2)
    source = {"host": "node2", "path": str(origin)}
    variables = {"vllm_packs": [release_pack(tmp_path / "release")], "vllm_model": None, "vllm_model_source": source}
    run = fleet.run("deploy", vllm_batch_size=2, **variables, **(PEERS if shutil.which("rsync") else {}))
    assert (set(run.results.values()), run.output.count("the controller gets")) == ({"deployed"}, 1), run.output
    assert [served(host) for host in fleet.hosts.values()] == [LOADED] * 2
    assert list((tmp_path / "cache/fleetops-vllm/passing").iterdir()) == []
