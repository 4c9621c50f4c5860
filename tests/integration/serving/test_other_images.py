"""Images that are laid out unlike the official one, and what is refused of an image before the stop."""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support import containers
from tests.support.containers import PYTHON, SITE
from tests.support.fleet import FAKE_VLLM
from tests.support.pack_files import write_files
from tests.support.played_fleet import PlayedFleet

pytestmark, engine = [pytest.mark.slow, pytest.mark.long], containers.engine
TAG = "localhost/vllm:usual"


@pytest.fixture
def fleet(engine, open_folder, monkeypatch):
    fleet = PlayedFleet(open_folder, 1, monkeypatch)
    fleet.node = fleet.hosts["node1"]
    fleet.node.variables = {"vllm_python": None, "vllm_env": {}, "vllm_user": "nobody"}
    yield fleet
    fleet.stop()


def deployed(played):
    assert set(played.results.values()) == {"deployed"}, "\n".join(played.report)


def venv(folder):
    shutil.copytree(FAKE_VLLM, folder / f"lib/{PYTHON}/site-packages")
    write_files(folder, {"pyvenv.cfg": "home = /usr/bin\ninclude-system-site-packages = false\n", "bin/vllm": ""})
    (folder / "bin/python3").symlink_to(f"/usr/bin/{PYTHON}")
    return {"layout": "bare", "layers": [containers.layer_of(folder, "/opt/venv")]}


def without(folder, *programs):
    with tarfile.open(folder / "layer.tar", "w") as layer:
        for name in programs:
            layer.addfile(tarfile.TarInfo(f"usr/bin/.wh.{name}"))
    return {"layers": [folder / "layer.tar"]}


def editable(folder):
    layers = [containers.layer_of(FAKE_VLLM, "/workspace/src")]
    return {"layout": "bare", "layers": layers, "files": {f"{SITE}/vllm.pth": "/workspace/src\n"}}


IMAGES = {
    "a venv that only the entrypoint names": lambda at: {
        **venv(at),
        "settings": {"Entrypoint": ["/opt/venv/bin/vllm", "serve"]},
    },
    "a venv on PATH, and a user of its own": lambda at: {
        **venv(at),
        "settings": {
            "User": "2000:0",
            "Env": ["PATH=/opt/venv/bin:/usr/bin", "HOME=/home/app"],
            "StopSignal": "SIGQUIT",
        },
    },
    "no shell and no python3": lambda at: {
        **without(at, "sh", "bash", "dash", "env", "python3"),
        "settings": {"Entrypoint": [f"/usr/bin/{PYTHON}", "-m", "vllm.entrypoints.openai.api_server"]},
    },
    "a checkout, and a volume": lambda at: {**editable(at), "settings": {"Volumes": {"/data": {}}, "Cmd": ["--help"]}},
}


@pytest.mark.parametrize("kind", IMAGES)
def test_it_is_patched_and_serves_from_a_read_only_root_with_no_setting(fleet, engine, tmp_path, kind):
    engine.load("localhost/other:1", **IMAGES[kind](tmp_path))
    runtime = {"image": "localhost/other:1", "options": ["--read-only"]}
    deployed(fleet.deploy(1, vllm_runtime=runtime))
    (container,), started = engine.containers(), fleet.node.debug()
    ask = "import vllm; open('/tmp/socket', 'w'); print(vllm.RELEASE)"
    python = Path(f"/proc/{engine('inspect', '--format={{.State.Pid}}', container).strip()}/cmdline").read_text()
    assert engine("exec", container, python.partition("\0")[0], "-c", ask) == "1\n"
    assert started["env"]["HOME"] == str(fleet.node.state / "home")
    assert ("/opt/venv/bin" in started["env"]["PATH"].split(":")) == ("venv" in kind)
    assert fleet.play("remove").results == {"node1": "removed"}
    assert engine.containers() == [] and engine("volume", "ls", "--quiet") == ""


def test_a_cache_that_the_image_names_stays_only_if_it_is_of_use(fleet, engine, open_folder):
    (open_folder / "volume").mkdir()
    (open_folder / "volume").chmod(0o777)
    env = ["HF_HOME=/root/hf", "XDG_CACHE_HOME=/tmp/cache", "TIKTOKEN_CACHE_DIR=/baked", "TORCH_HOME=/volume/torch"]
    (open_folder / "made/hub").mkdir(parents=True)
    empty = [containers.layer_of(open_folder / "made", "/tmp/cache")]
    engine.load("localhost/caches:1", env=env, files={"/baked/tokens": ""}, layers=empty)
    runtime = {"image": "localhost/caches:1", "options": ["-v", f"{open_folder}/volume:/volume"]}
    deployed(fleet.deploy(1, vllm_runtime=runtime))
    assert [each for each in env if each.partition("=")[0] in fleet.node.debug()["env"]] == env[2:]


def test_what_its_user_has_installed_goes_before_the_systems(fleet, engine, tmp_path):
    site = f"/home/app/.local/lib/{PYTHON}/site-packages"
    home = shutil.copytree(FAKE_VLLM, tmp_path / site[1:]).parents[3]
    for tag, mode in (("closed", 0o700), ("open", 0o755)):
        home.chmod(mode)
        layers = [containers.layer_of(home.parent, "/home")]
        engine.load(f"localhost/user:{tag}", layers=layers, env=["HOME=/home/app"], settings={"User": "2000"})
    refused = fleet.deploy(1, vllm_runtime={"image": "localhost/user:closed"})
    assert f"{site} is closed to it" in refused.data["nodes"]["node1"]["failure"]
    deployed(fleet.deploy(1, vllm_runtime={"image": "localhost/user:open"}))
    (container,) = engine.containers()
    assert site in fleet.node.debug()["env"]["PYTHONPATH"].split(":")
    assert "RELEASE" in engine("exec", container, "cat", f"{site}/vllm/__init__.py")


def test_two_servers_share_an_image_and_leave_each_other_alone(fleet_of, engine):
    engine.load(TAG)
    fleet, variables = fleet_of(2, PlayedFleet), {"vllm_python": None, "vllm_env": {}, "vllm_runtime": {"image": TAG}}
    deployed(fleet.deploy(1, **variables))
    both = set(engine.containers())
    deployed(fleet.deploy(2, limit=["node1"], **variables))
    assert fleet.play("remove", limit=["node1"], **variables).results == {"node1": "removed"}
    assert len(both) == 2 and len(both.intersection(engine.containers())) == len(engine.containers()) == 1
    assert fleet.deploy(1, limit=["node2"], **variables).results == {"node2": "unchanged"}


def test_what_an_image_cannot_do_is_refused_while_the_old_server_runs(fleet, engine, open_folder):
    node, hub = fleet.node, write_files(open_folder / "hub", {"token": "t", "hub/models--org--m/x": ""})
    (hub / "token").chmod(0o600)
    first = engine.load(TAG)
    engine.load("localhost/empty:1", layout="bare")
    engine.load("localhost/mainframe:1", layout="bare", architecture="s390x")
    node.variables["vllm_runtime"] = {"image": TAG}
    deployed(fleet.deploy(1))
    before = engine.containers()
    comma = shutil.copytree(node.model, open_folder / "a,b")
    for variables, message in (
        ({"vllm_runtime": {"image": "localhost/empty:1"}}, "finds no vLLM"),
        ({"vllm_runtime": {"image": "localhost/mainframe:1"}}, "is for the architecture s390x"),
        ({"vllm_python": "/absent/python"}, "names the image's own Python"),
        ({"vllm_python": "/bin/false"}, "Set vllm_python to a Python 3.8 or newer there"),
        ({"vllm_runtime": {"image": TAG, "options": ["--no-such", "1"]}}, "no-such"),
        ({"vllm_runtime": {"image": TAG, "options": ["-v", f"{hub}:{SITE}/vllm/x"]}}, "among the image's packages"),
        ({"vllm_args": {"distributed_executor_backend": "ray"}}, "cannot join this node's Ray cluster"),
        ({"vllm_model": "/within"}, "A model within the image is not served"),
        ({"vllm_model": str(comma)}, "has a comma or a quote"),
        ({"vllm_model": "org/m", "vllm_env": {"HF_HOME": str(hub)}}, "cannot read the hub's token"),
    ):
        played = fleet.deploy(2, **variables)
        assert message in (played.data["nodes"]["node1"].get("failure") or ""), (message, played.report)
        assert engine.containers() == before

    engine.load("localhost/vllm:next", env=["NEXT=1"])
    deployed(fleet.deploy(1, vllm_runtime={"image": "localhost/vllm:next"}))
    engine("rmi", "--force", first)
    assert "no longer has its image" in "\n".join(fleet.play("rollback").report)
    assert node.debug()["env"]["NEXT"] == "1"


@pytest.mark.parametrize("volume", ["FOLDER:/models", "MODEL:/model", "MODEL:MODEL"])
def test_no_volume_makes_the_model_writable(fleet, engine, open_folder, volume):
    engine.load(TAG)
    model = shutil.copytree(fleet.node.model, open_folder / "models/model")
    option = volume.replace("FOLDER", str(model.parent)).replace("MODEL", str(model))
    deployed(
        fleet.deploy(1, vllm_model=str(model), vllm_user="root", vllm_runtime={"image": TAG, "options": ["-v", option]})
    )
    (container,), script = engine.containers(), f"touch /models/other /models/model/x /model/x {model}/x || true"
    engine("exec", container, "sh", "-c", script)
    assert not (model / "x").exists() and (model.parent / "other").exists() == ("FOLDER" in volume)


@pytest.mark.parametrize("entrypoint", [["/patch-and-serve.sh"], ["vllm", "serve", "--enable-auto-tool-choice"]])
def test_a_pasted_line_that_relies_on_more_than_vllm_serve_is_refused(fleet, engine, entrypoint):
    engine.load("localhost/own:1", settings={"Entrypoint": entrypoint})
    line, model = (
        f"{engine.name} run -v {fleet.node.model}:/m {{}} /m",
        {"vllm_model": None, "vllm_rehearse_only": True},
    )
    refused = fleet.deploy(1, vllm_command=line.format("localhost/own:1"), **model)
    assert f"starts, with {entrypoint[0]}. That is not run here" in refused.data["nodes"]["node1"]["failure"]
    assert fleet.deploy(1, vllm_command=line.format("--entrypoint vllm localhost/own:1 serve"), **model).failed == []
    engine.load(TAG)
    assert fleet.deploy(1, vllm_command=line.format(TAG), **model).failed == []


def test_the_gpus_of_another_vendor_are_not_counted(fleet, engine):
    engine.load(TAG)
    four = {"vllm_args": {"tensor_parallel_size": 4}}
    assert "needs 4 GPUs" in fleet.deploy(1, vllm_runtime={"image": TAG}, **four).data["nodes"]["node1"]["failure"]
    deployed(fleet.deploy(1, vllm_runtime={"image": TAG, "options": ["--device", "/dev/null:/dev/mxcd"]}, **four))
