import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import requests
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.variables import Variables


def read(command, **others):
    return requests.read(Variables({"vllm_command": command, **others}))


def test_a_usual_line():
    request = read("""
        sudo docker run -dit --rm --name chat --restart=always --runtime nvidia --gpus all \\
          -v /srv/hf:/root/.cache/huggingface -e "A=b c" --env=B=2 -p 9000:8000 --ipc=host --shm-size 8g \\
          vllm/vllm-openai:v0.36.0 --model org/model -tp 2
    """)
    options = ["--runtime", "nvidia", "--gpus", "all", "--ipc", "host", "--shm-size", "8g"]
    assert request.runtime == {
        "image": "vllm/vllm-openai:v0.36.0",
        "engine": "docker",
        "options": options,
        "relies_on": ["Entrypoint"],
    }
    assert request.env == {"A": "b c", "B": "2", "HF_HOME": "/srv/hf"}
    server = request.server
    assert (server.model, server.host, server.port, server.args) == ("org/model", "0.0.0.0", 9000, {"-tp": 2})


@pytest.mark.parametrize(
    "rest",
    [
        "image org/m --x 1",
        "image --model org/m --x 1",
        "image vllm serve org/m --x 1",
        "--entrypoint vllm image serve org/m --x 1",
        "--entrypoint '' image vllm serve org/m --x 1",
        """--entrypoint '["vllm", "serve"]' image org/m --x 1""",
        "--entrypoint=python3 image -m vllm.entrypoints.openai.api_server --model org/m --x 1",
        "--entrypoint /bin/bash image -c 'exec vllm serve org/m --x 1'",
    ],
)
def test_each_way_to_name_the_program(rest):
    request = read(f"/usr/bin/podman container run {rest}")
    relied = {} if "--entrypoint" in rest else {"relies_on": ["Entrypoint"]}
    assert request.runtime == {"image": "image", "engine": "podman", **relied}
    assert (request.server.model, request.server.args) == ("org/m", {"--x": 1})


@pytest.mark.parametrize(
    ("options", "flags", "address"),
    [
        ("-p 127.0.0.1:9:8000", "--host 0.0.0.0", ("127.0.0.1", 9)),
        ("-p9:7/tcp", "--port 7", ("0.0.0.0", 9)),
        ("--publish=[::1]:9:8000", "", ("::1", 9)),
        ("--network host -p 1:2", "--host 10.0.0.1 --port 7", ("10.0.0.1", 7)),
        ("", "--host 0.0.0.0 --port 7", ("127.0.0.1", 7)),
    ],
)
def test_the_server_is_open_no_further_than_the_container_was(options, flags, address):
    server = read(f"docker run {options} image org/m {flags}").server
    assert (server.host, server.port) == address


def test_what_the_server_reads_is_found_on_the_node_and_clients_keep_the_models_name():
    request = read(
        "docker run -v /data:/m:ro --mount type=bind,src=/fast/a,dst=/m/a -v /out:/out2 -v /c:/cache"
        " -e HF_HOME=/cache/h image /m/big --chat-template /m/t.jinja --lora-modules a=/m/a b=/m/ab"
        """ --download-dir /out2 --speculative-config '{"model": "/m/small"}' --root-path /m"""
    )
    assert (request.server.model, request.env) == ("/data/big", {"HF_HOME": "/c/h"})
    assert request.server.args == {
        "--chat-template": "/data/t.jinja",
        "--lora-modules": ["a=/fast/a", "b=/data/ab"],
        "--download-dir": "/out2",
        "--speculative-config": {"model": "/data/small"},
        "--root-path": "/m",
        "served-model-name": "/m/big",
    }
    assert request.runtime["options"][1::2] == [
        "/data:/m:ro",
        "type=bind,src=/fast/a,dst=/m/a",
        "/out:/out2",
        "/c:/cache",
    ]


def test_a_model_that_keeps_its_path_or_has_a_name_needs_no_other():
    same = read("docker run -v /m:/m image /m")
    assert (same.server.args, same.runtime) == ({}, {"image": "image", "engine": "docker", "relies_on": ["Entrypoint"]})
    named = read("docker run -v /d:/root/m image /root/m", vllm_args={"served_model_name": "chat"})
    assert (named.server.model, named.server.args) == ("/d", {"served_model_name": "chat"})


@pytest.mark.parametrize(
    ("volume", "env"),
    [
        ("/c:/root/.cache", {"HF_HOME": "/c/huggingface"}),
        ("compiled:/root/.cache/vllm", {}),
        ("/c:/root/.cache/huggingface/hub/", {"HF_HUB_CACHE": "/c"}),
    ],
)
def test_downloads_in_roots_home_are_still_used_and_compiled_code_is_not(volume, env):
    assert read(f"docker run -v {volume} image org/m").env == env


@pytest.mark.parametrize(
    ("given", "visible", "options"),
    [
        ("""--gpus '"device=10,3"'""", "3,10", ["--gpus", "all"]),
        ("--gpus 2", "0,1", ["--gpus", "all"]),
        ("--gpus device=4,5,6 -e CUDA_VISIBLE_DEVICES=2,0", "6,4", ["--gpus", "all"]),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=2", "2", ["--gpus", "all"]),
        ("--device nvidia.com/gpu=1 --device nvidia.com/gpu=2", "1,2", ["--device", "nvidia.com/gpu=all"]),
        ("-e NVIDIA_VISIBLE_DEVICES=7", "7", ["--env", "NVIDIA_VISIBLE_DEVICES=all"]),
        (
            "--runtime iluvatar -e IX_VISIBLE_DEVICES=0",
            None,
            ["--runtime", "iluvatar", "--env", "IX_VISIBLE_DEVICES=0"],
        ),
    ],
)
def test_the_server_gets_the_gpus_that_the_container_had(given, visible, options):
    request = read(f"docker run {given} image org/m")
    assert (request.env.get("CUDA_VISIBLE_DEVICES"), request.runtime["options"]) == (visible, options)


@pytest.mark.parametrize(
    ("rest", "volumes"),
    [
        ("-v /m/big:/m:ro image /m", []),
        ("-v /data/models:/data:ro image /data/big --chat-template /data/t.jinja", []),
        ("-v /data/models:/data -e TUNED=/data/tuned image /data/big", ["/data/models:/data"]),
        ("-v /hf:/root/.cache/huggingface:z,ro image org/m", ["/hf:/hf:ro"]),
        ("--mount type=bind,src=/c,dst=/c,readonly -e HF_HOME=/c image org/m", ["/c:/c:ro"]),
    ],
)
def test_no_volume_is_in_the_way_of_the_nodes_paths_and_none_becomes_writable(rest, volumes):
    assert read(f"docker run {rest}").runtime.get("options", [])[1::2] == volumes


def test_a_secret_in_the_old_servers_commands_never_leaves_the_controller():
    commands = {"vllm_legacy_stop": "docker stop a", "vllm_legacy_start": "docker run image --api-key s3cret"}
    with pytest.raises(FleetError, match="holds a secret"):
        read("docker run image m", vllm_api_key=["other", "s3cret"], **commands)


def test_a_secret_in_the_line_is_in_no_request():
    variables = Variables({"vllm_command": "docker run -e MY_PASSWORD=s3cret image org/m"})
    assert "s3cret" not in str(requests.read(variables))
    assert variables["vllm_secret_env"] == {"MY_PASSWORD": "s3cret"}


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("-u 0 image m", "--user, which cannot be kept. Name the server's account in vllm_user"),
        ("--env-file s3cret image m", "--env-file, which cannot"),
        ("--network mine image m", "--network, which cannot"),
        ("-dP image m", "-P, which cannot"),
        ("--pid=host image m", "--pid, which cannot"),
        ("--novel=s3cret image m", "--novel, which cannot"),
        ("-p 1:8000 -p 2:8000 image m", "-p 2:8000"),
        ("-p 8000 image m", "-p 8000"),
        ("-p 1:2 image m", "-p 1:2"),
        ("-p 99999:8000 image m", "from 1 to 65535"),
        ("-e HF_TOKEN image m", "-e HF_TOKEN, whose value only a shell has"),
        ("-e HF_TOKEN=s3cret image m", "vllm_secret_env"),
        ('-e "HF_TOKEN=$HF_TOKEN" image m', "is a secret. Take it out"),
        ("-e 's3cret x' image m", "names no variable"),
        ("image m --api-key s3cret", "Set vllm_api_key"),
        ("-v ~/m:/m image /m", "starts with ~"),
        ("-v ./m:/m image /m", "depends on the working folder"),
        ("-v weights:/m image /m", "the model in the engine's own volume weights"),
        ("-v /t:/root/data image m", "volume at /root/data"),
        ("-v /d:/m -v /c.json:/m/config.json image /m/", "volume at /m/config.json, within the model"),
        ("-v /d:/m -v /w:/m/a/w image org/m --lora-modules a=/m/a", "volume at /m/a/w, within /m/a"),
        ("image /m", "the model /m in no volume"),
        ("--gpus driver=x image m", "--gpus driver=x"),
        ("--gpus 1 -e CUDA_VISIBLE_DEVICES=1 image m", "beyond the GPUs"),
        ("--entrypoint /start.sh image m", "the program /start.sh"),
        ("image bash -c 'pip install x && vllm serve m'", "has &&"),
        ("--rm", "no image"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(rest, message):
    with pytest.raises(FleetError, match=f"^vllm_command .*{message}") as refusal:
        read(f"docker run {rest}")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("prefix", "others", "message"),
    [
        ("A=1", {}, "sets A for docker, and not for the server"),
        ("", {"vllm_runtime": {"lock": "a"}}, "sets the runtime, and so does vllm_runtime"),
        ("", {"vllm_port": 1}, "listens on 9, and vllm_port is 1"),
    ],
)
def test_nothing_is_said_twice(prefix, others, message):
    with pytest.raises(FleetError, match=message):
        read(f"{prefix} docker run -p 9:8000 image m", **others)
