"""What a container is given. No GPU is at hand, so the engines' words for one are only compared."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.children import Account
from ansible_collections.fleetops.vllm.plugins.module_utils._launcher import contained
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import rehearsal
from ansible_collections.fleetops.vllm.plugins.module_utils._operations.obstacles import refuse_closed_token
from ansible_collections.fleetops.vllm.plugins.module_utils._operations.preview import closed_caches
from ansible_collections.fleetops.vllm.plugins.module_utils._records.image import Image
from ansible_collections.fleetops.vllm.plugins.module_utils._runtime import image_helper, images
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor import containers, hand_started, systemctl
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor.containers import Container, Engine

from tests.support.nodes import facts, gpu, program
from tests.support.pack_files import refusal, write_files
from tests.support.records import release, server

IMAGE = Image("docker", "sha256:" + "a" * 64, "localhost/vllm:1")


@pytest.fixture
def words(tmp_path, monkeypatch):
    devices = write_files(tmp_path / "dev", dict.fromkeys(("kfd", "dri", "iluvatar0", "iluvatar1", "itrctl"), ""))
    moved = {name: [f"{tmp_path}{path}" for path in paths] for name, paths in containers.DEVICES.items()}
    monkeypatch.setattr(containers, "DEVICES", moved)

    def words(engine, platform, *options, **more):
        Engine(engine, "/bin/false", {}).note_in(str(tmp_path))
        image = replace(IMAGE, engine=engine, options=images.read_options(options), folder=str(tmp_path / "a"))
        command = Container(image, "python3", platform, **more).command("name", "host", Account(990, 990, [44, 990]))
        return [word.replace(str(devices), "/dev") for word in command]

    return words


@pytest.mark.parametrize(
    ("engine", "platform", "options", "expected"),
    [
        ("docker", "cpu", [], []),
        ("docker", "nvidia", [], ["--ipc=host", "--gpus=all"]),
        ("podman", "nvidia", [], ["--ipc=host", "--device=nvidia.com/gpu=all"]),
        ("docker", "amd", [], ["--ipc=host", "--device=/dev/kfd", "--device=/dev/dri"]),
        ("podman", "corex", [], [f"--device=/dev/{name}" for name in ("iluvatar0", "iluvatar1", "itrctl")]),
        ("docker", "corex", ["--runtime", "iluvatar"], ["--runtime=iluvatar"]),
        ("docker", "nvidia", ["--gpus", "device=1", "--shm-size=8g"], ["--gpus=device=1"]),
        ("docker", "cpu", ["--device /dev/davinci0"], ["--device=/dev/davinci0"]),
    ],
)
def test_a_server_gets_its_gpus_by_platform_or_by_its_options(words, engine, platform, options, expected):
    command = words(engine, platform, *options)
    assert [word for word in command if word.startswith(("--gpus", "--device", "--runtime", "--ipc"))] == expected
    assert {"--user=990:990", "--group-add=44", "--cap-drop=ALL", "--pull=never"} <= set(command)


def test_only_a_server_that_spans_machines_gets_the_nodes_infiniband(words, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "RDMA", f"{tmp_path}/dev/infiniband")
    assert "--device=/dev/infiniband" not in words("docker", "nvidia", spans_machines=True)
    os.mkdir(containers.RDMA)
    assert "--device=/dev/infiniband" in words("docker", "nvidia", spans_machines=True)
    assert "--device=/dev/infiniband" not in words("docker", "nvidia")
    chosen = words("docker", "nvidia", f"--device={containers.RDMA}/uverbs1", spans_machines=True)
    assert [word for word in chosen if "infiniband" in word and "device" in word] == [
        "--device=/dev/infiniband/uverbs1"
    ]


def test_options_are_read_in_each_spelling_and_again():
    given = ["-v", "/a:/b:ro", "-v/c:/d", "-eA=1", "--privileged", "--ulimit", "stack=-1", "--net", "host", "--rm"]
    read = ["--volume=/a:/b:ro", "--volume=/c:/d", "--env=A=1", "--privileged", "--ulimit=stack=-1"]
    assert images.read_options(given) == images.read_options(read) == read
    assert containers.mounted_by([*read, "--mount=type=bind,src=/x,dst=/y/", "--tmpfs=/t:rw"]) == {
        "/b": "/a",
        "/d": "/c",
        "/y": "/x",
        "/t": "",
    }


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["-p", "8000:8000"], "--publish"),
        (["--network=bridge"], "--network"),
        (["--pid", "host"], "--pid"),
        (["-d"], "--detach"),
        (["-it"], "-it"),
        (["--restart=always"], "--restart"),
        (["--device"], "--device has no value"),
        (["--privileged", "s3cret/image"], "belongs to no flag"),
        (["-e", "HF_TOKEN=s3cret"], "vllm_secret_env"),
        (["-e", "INHERITED"], "--env INHERITED"),
        (["-e", "PYTHONPATH=/x"], "vllm_env"),
    ],
)
def test_an_option_that_would_undo_a_promise_is_refused_by_name(options, named):
    message = refusal(images.read_options, options)
    assert named in message and "s3cret" not in message


def test_gpus_that_options_leave_out_are_not_the_servers():
    cards = [{"index": number, "uuid": f"GPU-{number}"} for number in range(4)]

    def chosen(option, **env):
        return [card["index"] for card in images._chosen(cards, replace(IMAGE, options=[option]), env)]

    assert chosen('--gpus="device=1,GPU-3"') == [1, 3]
    assert chosen("--device=nvidia.com/gpu=2") == chosen("--env=IX_VISIBLE_DEVICES=2") == [2]
    assert chosen("--gpus=2") == [0, 1]
    assert chosen("--device=nvidia.com/gpu=all", CUDA_VISIBLE_DEVICES="1") == [0, 1, 2, 3]
    assert "Choose in one place" in refusal(lambda: chosen("--gpus=device=1", CUDA_VISIBLE_DEVICES="0"))


def test_of_two_engines_docker_is_taken_only_if_it_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    program(tmp_path / "podman", "exit 0")
    for script, expected in (("echo Docker", "docker"), ("exit 1", "podman"), ("echo Podman Engine", "podman")):
        program(tmp_path / "docker", script)
        assert Engine.find(None).name == expected
    monkeypatch.setenv("DOCKER_HOST", "tcp://127.0.0.1:1")
    assert "no local socket" in refusal(Engine.find, "docker")


def test_a_container_sees_what_links_and_flags_name_and_writes_only_to_caches(tmp_path):
    names = ("hub/blobs/1", "hub/snapshots/a/config.json", "else/w.bin", "t.jinja", "hf/x", "dumps/x", "media/x")
    write_files(tmp_path, dict.fromkeys(names, ""))
    for link, leads in (("one", "../../blobs/1"), ("two", tmp_path / "else/w.bin"), ("up", ".."), ("gone", "/absent")):
        (tmp_path / "hub/snapshots/a" / link).symlink_to(leads)
    flags = {"chat-template": "t.jinja", "download-dir": "dumps", "allowed-local-media-path": "media"}
    args = {**{flag: str(tmp_path / name) for flag, name in flags.items()}, "root-path": "/usr"}
    described = server(model=str(tmp_path / "hub/snapshots/a"), args=args, image=IMAGE)
    env = {"HF_HOME": str(tmp_path / "hf"), "CUDA_HOME": str(tmp_path / "else"), "XDG_CACHE_HOME": "/tmp"}
    mounts = contained.mounts(release(server=described, env=env, roots={}))
    assert all(source == target for source, target, _ in mounts)
    assert {source.replace(f"{tmp_path}/", ""): is_writable for source, _, is_writable in mounts} == {
        **dict.fromkeys(("hub/snapshots/a", "hub/blobs", "else/w.bin", "t.jinja", "media"), False),
        **dict.fromkeys(("hf", "dumps"), True),
    }


def in_image(*options, env=None, **changes):
    described = server(image=replace(IMAGE, options=images.read_options(options)), **changes)
    return release(server=described, env=env or {})


def test_only_what_finds_the_engine_is_noted_of_the_environment(tmp_path, monkeypatch):
    program(tmp_path / "podman", "exit 0")
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "XDG_RUNTIME_DIR": "/run", "HOMEBREW_TOKEN": "s3cret"})
    assert set(Engine.find("podman").env) == {"PATH", "XDG_RUNTIME_DIR"}


def test_the_launcher_makes_a_folder_for_downloads_and_none_that_is_meant_to_be_in_a_volume(tmp_path):
    env, args = {"TRITON_CACHE_DIR": f"{tmp_path}/volume/triton"}, {"download-dir": f"{tmp_path}/new"}
    assert contained.caches(in_image("-v", f"/srv:{tmp_path}/volume", env=env, args=args)) == [f"{tmp_path}/new"]


@pytest.mark.parametrize(
    ("option", "is_refused"),
    [
        ("-v /other:HERE/m", True),
        ("--mount type=bind,src=/c.json,dst=HERE/m/config.json", True),
        ("-v /other.jinja:HERE/t.jinja:ro", True),
        ("--tmpfs HERE/m/sub", True),
        ("-v HERE/m:HERE/m:ro", False),
        ("-v /other:HERE", False),
    ],
)
def test_no_option_shows_the_server_other_files_than_the_releases(tmp_path, option, is_refused):
    write_files(tmp_path, {"m/config.json": "{}", "t.jinja": ""})
    named = {"model": f"{tmp_path}/m", "args": {"chat-template": f"{tmp_path}/t.jinja"}}
    assert len(list(contained.hidden(in_image(option.replace("HERE", str(tmp_path)), **named)))) == is_refused


@pytest.mark.skipif(os.geteuid() != 0, reason="needs another account")
@pytest.mark.parametrize(
    ("name", "folder", "model", "refused"),
    [
        ("VLLM_CACHE_ROOT", "roots/new", "/m", "cannot write"),
        ("VLLM_CACHE_ROOT", "open/new", "/m", None),
        ("VLLM_CACHE_ROOT", "closed/open", "/m", None),
        ("VLLM_CACHE_ROOT", "closed/open/new", "/m", "cannot write"),
        ("VLLM_CACHE_ROOT", "state/home/new", "/m", None),
        ("HF_HOME", "roots", "org/absent", "cannot write"),
        ("HF_HOME", "roots", "org/held", None),
        ("HF_HOME", "closed", "org/held", "cannot read"),
        ("HF_HOME", "closed", "/m", None),
        ("HF_HOME", "closed", "s3://bucket/m", None),
    ],
)
def test_a_cache_that_the_servers_account_cannot_use_is_named(name, folder, model, refused):
    with tempfile.TemporaryDirectory() as top:  # pytest's own folders are closed to other accounts
        write_files(Path(top), {f"{each}/hub/models--org--held/x": "" for each in ("roots", "open", "closed")})
        for each, mode in {".": 0o755, "open": 0o777, "closed": 0o700, "closed/open": 0o777}.items():
            Path(top, each).mkdir(exist_ok=True)
            Path(top, each).chmod(mode)
        wanted = in_image(env={name: f"{top}/{folder}"}, model=model)
        found = list(closed_caches(Store(f"{top}/state"), wanted, Account(65534, 65534, [])))
    assert [refused in each for each in found] == [True] * bool(refused)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs another account")
@pytest.mark.parametrize("user", ["nobody", "yet-to-be-made"])
def test_a_token_that_the_servers_account_cannot_read_is_refused_if_it_would_be_opened(tmp_path, user):
    token = write_files(tmp_path / "hf", {"token": "t"}) / "token"
    token.chmod(0o600)
    home, named = {"HF_HOME": str(token.parent)}, {"HF_TOKEN_PATH": str(token)}
    for env in (home, named):
        assert str(token) in refusal(refuse_closed_token, in_image(env=env, model="org/m", user=user), {})
    refuse_closed_token(in_image(env=home, model="org/m", user=user), {"HF_TOKEN": "t"})
    refuse_closed_token(in_image(env=home, model="/m", user=user), {})
    token.chmod(0o644)
    refuse_closed_token(in_image(env=home, model="org/m", user=user), {})
    assert containers.Mount(str(token), str(token)) in contained.mounts(in_image(env=named))


@pytest.mark.parametrize(
    ("folder", "command", "runs_it"),
    [
        ("/", "/usr/bin/docker start -a mine", True),
        ("/", "/bin/sh -c exec docker run --name=mine other", True),
        ("/", "docker run --gpus all vllm/vllm-openai:1", True),
        ("/", "/usr/bin/conmon --api-version 1 -n mine", True),
        ("/srv/llm", "/usr/bin/docker compose up -d", True),
        ("/", "/usr/bin/docker-compose -f /srv/llm/compose.yml up", True),
        ("/srv/else", "/usr/bin/docker compose up -d", False),
        ("/", "/usr/bin/docker start -a mine-too", False),
        ("/", "/usr/bin/docker logs -f mine", False),
        ("/", f"/usr/bin/containerd-shim-runc-v2 -id {'c' * 64} -address /run/docker/a.sock start", False),
    ],
)
def test_a_unit_is_known_by_the_command_with_which_it_starts_the_container(monkeypatch, folder, command, runs_it):
    monkeypatch.setattr(systemctl, "is_running", lambda: True)
    monkeypatch.setattr(systemctl, "commands", lambda: [("llm.service", folder, command)])
    settings = {"Image": "vllm/vllm-openai:1", "Labels": {"com.docker.compose.project.working_dir": "/srv/llm"}}
    found = hand_started._unit_that_runs({"Name": "/mine", "Id": "c" * 64, "Config": settings})
    assert found == ("llm.service" if runs_it else None)


def test_a_missing_or_stopped_engine_and_a_full_disk_are_named(tmp_path, monkeypatch):
    stopped = Engine("docker", str(program(tmp_path / "docker", "echo Cannot connect >&2; exit 1")), {})
    assert "Check that docker runs" in refusal(stopped.inspect, "a")
    monkeypatch.setattr(shutil, "which", lambda name, path: None)
    assert "This node has no docker or podman" in refusal(Engine.find, None)
    monkeypatch.setattr(image_helper, "SPARE", 1 << 60)
    assert "a copy of the image's" in refusal(image_helper.fetch, {"path": stopped.program, "copy": str(tmp_path)})


def test_the_rehearsal_asks_anew_for_the_gpus_that_were_remembered_of_an_image(monkeypatch):
    monkeypatch.setattr(images, "observe", lambda *arguments, afresh: facts(gpus=[gpu(fault="it has fallen off")]))
    request = SimpleNamespace(python="python3", interpreter=None, env={}, node=facts())
    assert "is sick: it has fallen off" in refusal(rehearsal._with_todays_gpus, request, in_image())
    assert rehearsal._with_todays_gpus(request, release()) is request
