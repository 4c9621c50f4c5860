"""Docker and Podman build an export's folder and the manual's recipe for a bake, and the results serve."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import clones, containers
from tests.support.containers import PYTHON, SITE
from tests.support.fleet import Fleet, free_port, release_pack, wait_for
from tests.support.pack_files import write_files

pytestmark, engine, registry = [pytest.mark.slow, pytest.mark.long], containers.engine, containers.registry
KEY = "k3y-of-the-container"


def build(engine, folder, tag):
    program, env = engine.program, os.environ
    if engine.name == "docker":  # the daemon's own client has BuildKit, and one that was added to the machine may not
        program = Path(shutil.which("dockerd")).parents[1] / "bin/docker"
        own = {"DOCKER_HOST": f"unix://{engine.folder}/socket", "DOCKER_CONFIG": f"{engine.folder}/client"}
        env = {**env, **own, "DOCKER_BUILDKIT": "1"}
    # Podman's own limits for a build are higher than a machine without CAP_SYS_RESOURCE allows.
    limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"] * (engine.name == "podman")
    command = [program, "build", "--network=none", *limits, "--tag", tag, folder]
    built = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stdout + built.stderr


@contextmanager
def serving(engine, tag, port, model):
    """Yields a function that gets a path with a key."""
    words = ["--network=host", "--env=VLLM_API_KEY", f"--volume={model}:/model:ro"]
    container = engine("run", "--detach", *words, tag, env={**os.environ, "VLLM_API_KEY": KEY}).strip()

    def status(path, key):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers={"Authorization": f"Bearer {key}"})
        try:
            with urllib.request.urlopen(request, timeout=10) as answer:
                return answer.status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            assert engine("ps", "--quiet").strip(), subprocess.getoutput(f"{engine.program} logs {container}")
            return None

    try:
        wait_for(lambda: status("/v1/models", KEY) == 200)
        assert status("/v1/models", "wrong") == 401
        yield lambda path: engine("exec", container, "cat", f"{SITE}/{path}")
    finally:
        engine("rm", "--force", container)


def test_one_command_makes_a_folder_of_an_image_and_packs_which_the_engine_builds(
    engine, registry, tmp_path, monkeypatch
):
    tools = {f"usr/bin/{name}": Path(shutil.which(name)).read_bytes() for name in ("tar", "gzip")}
    for file in write_files(tmp_path / "tools", tools).glob("usr/bin/*"):
        file.chmod(0o755)
    layers = [containers.layer_of(tmp_path / "tools")]
    ref = registry.publish(engine, "team/vllm:1", layers=layers, settings={"User": "2000"})[0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fleet, touched = Fleet(tmp_path, 1), tmp_path / "touched"
    node = fleet.hosts["node1"]
    write_files(tmp_path, {"hook.yml": f"- ansible.builtin.command: touch {touched}\n"})
    node.variables = {
        "ansible_connection": "ssh",
        "ansible_ssh_executable": "/bin/false",
        "vllm_before_drain_tasks": str(tmp_path / "hook.yml"),
        "vllm_legacy_stop": f"touch {touched}",
        "vllm_legacy_start": f"touch {touched}",
        "vllm_python": None,
        "vllm_env": {},
        "vllm_model": "/model",
        "vllm_api_key": "the-fleets-own-key",
        "vllm_export_dir": str(tmp_path / "exports"),
        "vllm_packs": [release_pack(tmp_path / "release", version="7")],
    }
    assert "Nothing names an image" in fleet.run("image").output
    run = fleet.run("image", vllm_runtime={"image": ref, "options": ["--device", "/dev/only-the-nodes"]})
    assert run.results == {"node1": "exported"}, run.output
    assert not (touched.exists() or node.state.exists() or engine.containers())
    (folder,) = (tmp_path / "exports").iterdir()
    assert f"ARG BASE={registry.address}/team/vllm@sha256:" in (folder / "Dockerfile").read_text()

    registry.publish(engine, "team/vllm:1", layout="bare")
    build(engine, folder, "localhost/built:1")
    with serving(engine, "localhost/built:1", node.port, node.model) as read:
        assert "RELEASE = '7'" in read("vllm/__init__.py")
    assert engine("image", "inspect", "--format={{.Config.User}}", "localhost/built:1") == "2000\n"


@pytest.fixture(scope="module")
def with_pip(tmp_path_factory):
    """A layer with what a build needs to install Ansible, which it would otherwise get from the network."""
    root = tmp_path_factory.mktemp("layer")
    for folder in (Path(f"/usr/lib/{PYTHON}/ensurepip"), Path("/usr/share/python-wheels")):
        shutil.copytree(folder, root / folder.relative_to("/"))
    shutil.copytree("/usr/lib/locale/C.utf8", root / "usr/lib/locale/C.utf8")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--python-version={PYTHON[6:]}"]
    wanted = ["ansible-core==2.17.*", "--requirement", clones.ROOT / "requirements.txt"]
    subprocess.run(
        [*pip, "--dest", root / "wheels", *wanted], env={**os.environ, "PIP_CONSTRAINT": os.devnull}, check=True
    )
    return containers.layer_of(write_files(root, {"etc/pip.conf": "[global]\nno-index = true\nfind-links = /wheels\n"}))


def test_the_manuals_recipe_bakes_an_image_whose_launcher_serves(engine, with_pip, tmp_path):
    engine.load("localhost/vendor:1", layers=[with_pip])
    (recipe,) = re.findall(r"(?s)```dockerfile\n(.*?)```", (clones.ROOT / "docs/containers.md").read_text())
    context, port = tmp_path / "context", free_port()
    clones.repository(context / "fleetops-vllm")
    release_pack(context / "release/fix", version="8")
    host = {"vllm_packs": ["./fix"], "vllm_model": "/model", "vllm_port": port, "vllm_api_key": "{{ in_the_vault }}"}
    files = {"Dockerfile": recipe.replace("your-vendor-image", "localhost/vendor:1")}
    write_files(context, {**files, "release/inventory.yml": json.dumps({"all": {"hosts": {"node1": host}}})})
    build(engine, context, "localhost/baked:1")
    with serving(engine, "localhost/baked:1", port, Fleet(tmp_path, 1).hosts["node1"].model) as read:
        assert "RELEASE = '8'" in read("vllm/__init__.py")
