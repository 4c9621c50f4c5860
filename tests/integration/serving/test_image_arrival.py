"""How an image comes and goes, with real Docker and Podman and a real registry."""

import base64
import shutil
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._runtime import bringing
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import registry as client
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import transfer

from tests.support import containers
from tests.support.containers import PASSWORD, USER, Registry
from tests.support.nodes import program
from tests.support.played_fleet import PlayedFleet

pytestmark, engine = pytest.mark.slow, containers.engine
LOGIN = {"username": USER, "password": PASSWORD}


@pytest.fixture(scope="module")
def registry(engine, tmp_path_factory):
    made = Registry(tmp_path_factory.mktemp("registry"), login=True)
    try:
        made.ref, made.id = made.publish(engine, "team/vllm:fixed")
        yield made
    finally:
        made.stop()


@pytest.fixture
def fleet(fleet_of, engine, registry):
    fleet = fleet_of(1, PlayedFleet)
    fleet.node, before = fleet.hosts["node1"], images(engine)
    fleet.node.variables = {"vllm_python": None, "vllm_env": {}, "vllm_registry_login": LOGIN}
    fleet.node.variables["vllm_runtime"] = {"image": registry.ref}
    fleet.stage = lambda **more: fleet.deploy(1, vllm_rehearse_only=True, **more)
    yield fleet
    fleet.stop()
    for left in images(engine) - before:
        engine("rmi", "--force", left)


def images(engine):
    return {"sha256:" + each.rpartition(":")[2] for each in engine("images", "--quiet", "--no-trunc").split()}


def ended(played, result):
    text = "\n".join([*played.lines, *played.report])
    assert set(played.results.values()) == {result}, text
    return text


def failure(played):
    assert played.failed, played.report
    return played.data["nodes"][played.failed[0]]["failure"]


def verbs(engine, since):
    return {call.split()[0] for call in engine.calls()[since:]}


def without_network(engine, tmp_path, monkeypatch):
    script = f'[ "$1" != pull ] || {{ echo network is unreachable >&2; exit 1; }}\nexec {engine.program} "$@"'
    monkeypatch.setenv("PATH", f"{program(tmp_path / 'offline' / engine.name, script).parent}:{engine.env['PATH']}")


def hidden_from_controller(monkeypatch):
    def refuse(*arguments):
        raise OSError("No route to host")

    monkeypatch.setattr(client.Registry, "_open", refuse)


@pytest.mark.long
def test_a_moved_tag_is_a_release_a_rollback_pulls_nothing_and_images_go_with_their_release(fleet, engine, registry):
    ref, first = registry.publish(engine, "team/vllm:moving", env=["BUILD=1"])
    fleet.node.variables["vllm_runtime"] = {"image": ref}
    ended(fleet.deploy(1, check_mode=True), "would change")
    assert first not in images(engine) and not fleet.node.state.exists()
    ended(fleet.deploy(1), "deployed")

    calls, fleet.events = len(engine.calls()), []
    ended(fleet.deploy(1), "unchanged")
    assert len(fleet.events) == 1 and not verbs(engine, calls) & {"run", "pull", "tag"}

    second = registry.publish(engine, "team/vllm:moving", env=["BUILD=2"])[1]
    assert "its tag has moved" in ended(fleet.deploy(1), "deployed")
    engine("image", "prune", "--force")
    calls, asked = len(engine.calls()), registry.log.read_text()
    ended(fleet.play("rollback"), "restored")
    assert ("pull" in verbs(engine, calls), registry.log.read_text()) == (False, asked)

    fleet.node.variables["vllm_runtime"] = {"image": registry.ref}
    for version in (2, 3, 4):
        ended(fleet.deploy(version, vllm_keep_releases=2), "deployed")
    assert images(engine) & {first, second, registry.id} == {registry.id}
    ended(fleet.play("remove"), "removed")
    assert registry.id not in images(engine) and not fleet.node.state.exists()


def test_a_node_pulls_with_a_login_that_shows_nowhere(fleet, engine, registry):
    run = fleet.stage()
    assert (run.failed, registry.id in images(engine), "controller" in "\n".join(run.lines)) == ([], True, False)
    stored = b"".join(file.read_bytes() for file in fleet.node.state.rglob("*.*") if file.is_file())
    for secret in (PASSWORD, base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()):
        assert secret not in str([run, engine.calls()]) and secret.encode() not in stored
    ended(fleet.play("remove"), "removed")
    assert registry.id not in images(engine) and not fleet.node.state.exists()


def test_a_node_without_a_network_gets_it_through_the_controller(fleet, engine, registry, tmp_path, monkeypatch):
    without_network(engine, tmp_path, monkeypatch)
    monkeypatch.setattr(transfer, "LARGEST_PARCEL", 16 << 20)
    fleet.after = lambda host, what: list(fleet.node.state.glob("pulled/*.part")) and fleet.drop_connection()
    assert "Connection reset" in failure(fleet.stage())
    fleet.after = lambda host, what: None
    run = fleet.stage()
    assert (run.failed, registry.id in images(engine)) == ([], True), run.report
    assert "the controller sends it. network is unreachable" in "\n".join(run.lines)
    assert "the controller gets part 1 of" not in "\n".join(run.lines)
    assert {file.suffix for file in fleet.node.state.glob("pulled/*")} == {".json", ".ref"}
    ended(fleet.play("remove"), "removed")
    assert registry.id not in images(engine)


@pytest.mark.long
def test_a_registry_that_only_the_node_reaches_is_followed_in_one_call(fleet, engine, registry, monkeypatch):
    hidden_from_controller(monkeypatch)
    ref, first = registry.publish(engine, "team/vllm:inner", env=["BUILD=3"])
    fleet.node.variables["vllm_runtime"] = {"image": ref}
    wrong = failure(fleet.deploy(1, vllm_registry_login={**LOGIN, "password": "wrong"}))
    assert "The registry refused the login" in wrong and "No route to host" in wrong
    ended(fleet.deploy(1), "deployed")
    fleet.events.clear()
    ended(fleet.deploy(1), "unchanged")
    assert len(fleet.events) == 1
    assert "refused the login" in failure(fleet.deploy(1, vllm_registry_login={**LOGIN, "password": "wrong"}))
    second = registry.publish(engine, "team/vllm:inner", env=["BUILD=4"])[1]
    assert "its tag has moved" in ended(fleet.deploy(1), "deployed")

    engine("tag", first, ref)  # the user's, and out of date
    ended(fleet.deploy(1), "unchanged")
    assert fleet.node.debug()["env"]["BUILD"] == "4"
    ended(fleet.play("remove"), "removed")
    assert images(engine) & {first, second} == {first}


def test_an_outage_of_the_registry_changes_no_image_and_blocks_no_other_change(fleet, engine, tmp_path, capsys):
    failing = Registry(tmp_path / "failing")
    try:
        ref, good = failing.publish(engine, "team/vllm:latest", env=["BUILD=good"])
        fleet.node.variables["vllm_runtime"] = {"image": ref}
        ended(fleet.deploy(1), "deployed")
        failing.publish(engine, "team/vllm:latest", env=["BUILD=only rehearsed"])
        assert fleet.stage().failed == []
    finally:
        failing.stop()
    fleet.events.clear()
    ended(fleet.deploy(1), "unchanged")
    assert len(fleet.events) == 1
    assert f"keep the image that they have, {good[7:19]}" in " ".join(capsys.readouterr().err.split())

    ended(fleet.deploy(1, vllm_args={"max_num_seqs": 3}), "deployed")
    assert (fleet.node.debug()["env"]["BUILD"], fleet.node.debug()["argv"][-1]) == ("good", "3")
    other = fleet.deploy(1, vllm_runtime={"image": ref.replace("latest", "next")})
    assert "The node cannot pull" in failure(other)


def test_what_stands_in_the_way_is_refused_before_anything_is_pulled(fleet, engine, registry, monkeypatch):
    foreign = registry.publish(engine, "team/vllm:mainframe", layout="bare", architecture="s390x")[0]
    calls = len(engine.calls())
    for variables, message in (
        ({"vllm_registry_login": {**LOGIN, "password": "wrong"}}, "refused the login"),
        ({"vllm_registry_login": {"user": USER}}, "needs `username` and `password`"),
        ({"vllm_runtime": {"image": foreign}}, "is for the architecture s390x, and this node has"),
        ({"vllm_runtime": {"image": "localhost/absent:1"}}, "has no image localhost/absent:1"),
        ({"vllm_runtime": {"image": "--help"}}, "is no image's name"),
        ({"vllm_runtime": {"image": registry.ref, "lock": "a.txt"}}, "lock"),
    ):
        assert message in failure(fleet.stage(**variables))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=bringing.SPARE))
    assert f"has 512 MiB free, and the image {registry.ref} needs about" in failure(fleet.stage())
    assert "pull" not in verbs(engine, calls) and not fleet.node.state.exists()


@pytest.mark.long
def test_a_users_tag_never_stands_in_for_a_registry_that_does_not_answer(fleet, engine, registry, monkeypatch):
    assert fleet.stage().failed == []
    engine("tag", registry.id, registry.ref)
    hidden_from_controller(monkeypatch)
    assert "may be another image than its registry's" in failure(fleet.stage())


@pytest.mark.long
def test_nodes_that_serve_different_images_of_a_name_wait_for_its_registry(fleet_of, engine, tmp_path):
    fleet, failing = fleet_of(2, PlayedFleet), Registry(tmp_path / "failing")
    variables = {"vllm_python": None, "vllm_env": {}}
    try:
        for host in fleet.hosts:
            variables["vllm_runtime"] = {"image": failing.publish(engine, "team/vllm:split", env=[f"BUILD={host}"])[0]}
            ended(fleet.deploy(1, limit=[host], **variables), "deployed")
    finally:
        failing.stop()
    said = failure(fleet.deploy(1, **variables))
    assert "The nodes have different images of that name" in said
    variables["vllm_runtime"] = {"image": said.rstrip(".").split()[-1]}
    assert fleet.deploy(1, **variables).failed == []
    assert {host.debug()["env"]["BUILD"] for host in fleet.hosts.values()} == {"node2"}
    ended(fleet.play("remove", **variables), "removed")


@pytest.mark.long
def test_the_users_own_image_outlives_its_tag_and_is_never_deleted(fleet, engine):
    own = engine.load("localhost/own:1", env=["BUILD=own"])
    assert fleet.stage(vllm_runtime={"image": "localhost/own:1"}).failed == []
    engine("rmi", "localhost/own:1")
    assert own in images(engine)
    ended(fleet.play("remove"), "removed")
    assert own in images(engine)


@pytest.mark.long
def test_a_tag_that_moves_during_a_run_gives_all_nodes_one_image_which_goes_with_the_last(fleet_of, engine, registry):
    fleet = fleet_of(2, PlayedFleet)
    ref, first = registry.publish(engine, "team/vllm:racing", env=["BUILD=5"])
    variables = {"vllm_python": None, "vllm_env": {}, "vllm_registry_login": LOGIN, "vllm_runtime": {"image": ref}}
    moved = []
    fleet.once(
        "before", "node2", "stage", lambda: moved.extend(registry.publish(engine, "team/vllm:racing", env=["B=6"]))
    )
    assert fleet.deploy(1, vllm_rehearse_only=True, **variables).failed == []
    assert images(engine) & {first, moved[1]} == {first}
    for host, is_left in (("node1", True), ("node2", False)):
        ended(fleet.play("remove", limit=[host], **variables), "removed")
        assert (first in images(engine)) == is_left


@pytest.mark.long
def test_nodes_with_different_images_of_one_name_are_refused(fleet_of, engine):
    fleet, name = fleet_of(2, PlayedFleet), "localhost/built:1"
    first = engine.load(name, env=["BUILD=7"])

    def on_another_machine():
        engine("rmi", "--force", first)
        engine.load(name, env=["BUILD=8"])

    fleet.once("before", "node2", "stage", on_another_machine)
    run = fleet.deploy(1, vllm_rehearse_only=True, vllm_python=None, vllm_env={}, vllm_runtime={"image": name})
    assert f"On another node, {name} is the image {first[7:19]}" in run.data["nodes"]["node2"]["failure"]
