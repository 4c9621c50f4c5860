"""Real Docker and Podman, each with a data root, socket and cgroup of its own; a registry; and small images.

Import the fixtures that you need. `engine` runs a test with both, and puts that one first on PATH.
"""

import base64
import ctypes
import functools
import hashlib
import io
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pip
import pytest

from tests.support import bi100
from tests.support.fleet import FAKE_VLLM, free_port, wait_for
from tests.support.nodes import program
from tests.support.pack_files import write_files
from tools import engines
from tools.commands import ToolError
from tools.lab import cgroups

ENGINES = ("docker", "podman")
USER, PASSWORD = "tester", "s3cret-of-the-registry"
_HTPASSWD = "tester:$2b$04$zJR05H5A.2SDcGA1OFJese/jE2niWSRoD9o0cSlnbsIz2Qgr5tbte\n"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PYTHON = Path("/usr/bin/python3").resolve().name
SITE = f"/usr/local/lib/{PYTHON}/dist-packages"
COREX = "/usr/local/corex-3.2.3"
COREX_SITE = f"{COREX}/lib64/python3/dist-packages"

_REGISTRIES = "home/.config/containers/registries.conf"
_SYSTEM = ("python3", "bash", "dash", "coreutils", "findutils", "grep", "sed", "libstdc++6")
_COMPILER = ("g++", "python3-dev")
_UNUSED = re.compile(
    r"^/(usr/share|var|etc)/|/(gconv|perl-base|test)/|/lto1$|lto-dump|-(dwp|ld\.gold|gp-.*)$|EXTERNALLY-MANAGED"
    r"|/lib(\w+san|c|m-.*|mvec|stdc\+\+|python.*)\.a$|/lib\w+san\.so"
)


def _output(*argv, **options):
    finished = subprocess.run(list(map(str, argv)), capture_output=True, text=True, check=False, **options)
    assert finished.returncode == 0, f"{argv}: {finished.stdout}{finished.stderr}"
    return finished.stdout


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="fleetops-images-")


def _installed_files(packages):
    """Of these Debian packages on this machine, and of those that they need."""
    rows = _output("dpkg-query", "-W", "-f=${binary:Package}\t${Pre-Depends},${Depends}\n").splitlines()
    known = {row.partition("\t")[0].partition(":")[0]: row.split("\t") for row in rows}
    wanted = list(packages)
    for name in wanted:
        for need in known[name][1].split(","):
            choices = (each.split()[0].partition(":")[0] for each in need.split("|") if each.strip())
            wanted += [each for each in choices if each in known and each not in wanted][:1]
    listed = _output("dpkg-query", "-L", *(known[name][0] for name in wanted)).splitlines()
    found = (Path(line) for line in listed if line.startswith("/") and not _UNUSED.search(line))
    return {path.parent.resolve() / path.name for path in found if path.is_file()}


@functools.cache
def layer_with(*packages):
    """Debian packages of this machine. Without any, those that every image has."""
    files = _installed_files(_SYSTEM)
    if packages:
        files = _installed_files(packages) - files
    files |= {each for file in files if file.suffix == ".py" for each in file.parent.glob(f"__py*/{file.stem}.*")}
    path = Path(_scratch().name, "+".join(("system", *packages)) + ".tar")
    with tarfile.open(path, "w") as layer:
        for top in (Path("/", name) for name in ("bin", "sbin", "lib", "lib64")):
            if top.is_symlink():
                layer.add(top)
        for file in sorted({*files, *(folder for each in files for folder in each.parents[:-1])}):
            layer.add(file, recursive=False)
    return path


def layer_of(folder, at="/"):
    """A layer that has `folder` at `at`. The same files give the same bytes."""

    def plain(info):
        info.uid, info.gid, info.uname, info.gname, info.mtime = 0, 0, "", "", 1_700_000_000
        return None if "__pycache__" in info.name else info

    path = Path(tempfile.mkdtemp(dir=_scratch().name), "layer.tar")
    with tarfile.open(path, "w") as layer:
        for child in sorted(Path(folder).iterdir()):
            layer.add(child, f"{at}/{child.name}".lstrip("/"), filter=plain)
    return path


def _top_layer(layout, files):
    root = Path(tempfile.mkdtemp(dir=_scratch().name))
    write_files(root, {"etc/passwd": "root:x:0:0::/root:/bin/bash\n", "etc/group": "root:x:0:\n"})
    for name, mode in (("tmp", 0o1777), ("root", 0o700), ("vllm-workspace", 0o755)):
        (root / name).mkdir()
        (root / name).chmod(mode)
    site, corex_site = root / SITE[1:], root / COREX_SITE[1:]
    site.mkdir(parents=True)
    if layout == "official":
        shutil.copytree(FAKE_VLLM, site, dirs_exist_ok=True)
    if layout == "bi100":
        shutil.copytree(FAKE_VLLM, corex_site)
        shutil.copytree(Path(pip.__file__).parent, site / "pip")
        bi100.write_vendor_packages(corex_site, site)
        shutil.copytree(Path(__file__).with_name("corex_tools"), root / COREX[1:] / "bin")
        write_files(root / COREX[1:], {"release-corex.txt": "Iluvatar CoreX SDK 3.2.3\n"})
        (root / "usr/local/corex").symlink_to("corex-3.2.3")
        (root / COREX[1:] / "lib").symlink_to("lib64")
    return layer_of(write_files(root, {path.lstrip("/"): content for path, content in files.items()}))


@functools.cache
def _digest(path):
    with open(path, "rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _image(layout="official", files=None, layers=(), env=(), architecture=None, settings=()):
    """The file of its configuration, and its layers. `layout` is official, bi100 or bare (without vLLM)."""
    is_bi100 = layout == "bi100"
    parts = [layer_with(), *([layer_with(*_COMPILER)] if is_bi100 else []), *layers]
    parts.append(_top_layer(layout, files or {}))
    usual = [f"PATH={'/usr/local/corex/bin:' * is_bi100}{SYSTEM_PATH}"]
    usual += ["PYTHONPATH=/usr/local/corex/lib/python3/dist-packages"] * is_bi100
    config = {
        "architecture": architecture or {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {
            "Env": [*usual, *env],
            "Entrypoint": None if is_bi100 else ["vllm", "serve"],
            "WorkingDir": "/vllm-workspace",
            **dict(settings),
        },
        "rootfs": {"type": "layers", "diff_ids": [_digest(part) for part in parts]},
        "history": [{"created_by": "the tests"} for _ in parts],
    }
    path = parts[-1].with_name("config.json")
    path.write_text(json.dumps(config))
    return path, parts


def write_image(path, tag, layout="official", **options):
    """An archive for `load`. Returns the image's id."""
    config, layers = _image(layout, **options)
    names = {file: _digest(file).partition(":")[2] + file.suffix for file in (config, *layers)}
    manifest = json.dumps([{"Config": names[config], "RepoTags": [tag], "Layers": [names[each] for each in layers]}])
    with tarfile.open(path, "w") as archive:
        for file, name in names.items():
            archive.add(file, name)
        info = tarfile.TarInfo("manifest.json")
        info.size = len(manifest)
        archive.addfile(info, io.BytesIO(manifest.encode()))
    return _digest(config)


class Engine:
    """Call it with the words of a command line. `folder/bin` has a program of its name, which reaches only it.

    It changes the firewall only if it `publishes` ports, which is for a network of the test's own.
    """

    def __init__(self, name, publishes=False):
        self.publishes = publishes
        self.name, self.real = name, engines.install()[name]
        self.folder = Path(tempfile.mkdtemp(prefix="fleetops-engine-"))  # short, for its sockets
        self.cgroup = f"{self.folder.name}.scope"  # below our own
        self.program = self.folder / "bin" / name
        self.env = {"PATH": f"{self.program.parent}:{os.environ['PATH']}"}
        self._daemon = None
        command = self._set_up_docker() if name == "docker" else self._set_up_podman()
        program(self.program, f'echo "$*" >> {self.folder}/calls\n{command}')
        self.start()

    def _set_up_docker(self):
        if Path("/sys/class/net/docker0").exists():
            raise ToolError("A second dockerd would delete this machine's docker0. Use a machine without Docker.")
        settings = {
            **dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False),
            **{name: str(self.folder / name) for name in ("data-root", "exec-root", "pidfile")},
            "containerd-namespace": self.folder.name.replace("_", "x"),
            "cgroup-parent": self.cgroup,
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "bridge": "none",
            "hosts": [f"unix://{self.folder}/socket"],
        }
        if self.publishes:  # as for a client on another machine, the kernel passes connections on
            settings |= {"iptables": True, "userland-proxy": False, "bridge": ""}
        write_files(self.folder, {"daemon.json": json.dumps(settings)})
        own = f'DOCKER_HOST=unix://{self.folder}/socket DOCKER_CONFIG="${{DOCKER_CONFIG:-{self.folder}/client}}"'
        return f'export {own}\nexec {shlex.quote(str(self.real))} "$@"'

    def _set_up_podman(self):
        near, folder = self.real.parent, self.folder
        helpers = [str(near.parent / top / "podman") for top in ("lib", "libexec")]
        files = {
            "containers.conf": "[containers]\ndefault_ulimits = []\ncgroups = 'no-conmon'\n"  # which stays below ours
            f"[network]\nnetwork_config_dir = '{folder}/net'\n"
            f"[engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'file'\nlock_type = 'file'\n"
            f"tmp_dir = '{folder}/tmp'\nhelper_binaries_dir = {helpers}\nconmon_path = ['{near}/conmon']\n",
            "storage.conf": f"[storage]\ndriver = 'overlay'\ngraphroot = '{folder}/data'\nrunroot = '{folder}/run'\n",
            _REGISTRIES: "",
            "home/.config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
        }
        write_files(folder, files)
        own = f"CONTAINERS_CONF={folder}/containers.conf CONTAINERS_STORAGE_CONF={folder}/storage.conf"
        own += f" HOME={folder}/home"
        program(folder / "bin/docker", "exit 1")  # so that no search for an engine reaches this machine's own
        parent = f'case $1 in run|create|build) verb=$1; shift; set -- $verb --cgroup-parent={self.cgroup} "$@";; esac'
        return f'export {own} PATH={shlex.quote(str(near))}:{SYSTEM_PATH}\n{parent}\nexec podman "$@"'

    def __call__(self, *words, **options):
        return _output(self.program, *words, **options)

    def start(self):
        if self.name == "docker":
            with open(self.folder / "log", "ab") as log:
                command = ["dockerd", f"--config-file={self.folder}/daemon.json"]
                self._daemon = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

            def answers():
                assert self._daemon.poll() is None, (self.folder / "log").read_text()
                return subprocess.run([self.program, "version"], capture_output=True, check=False).returncode == 0

            wait_for(answers)

    def stop(self):
        """As a restart of the engine does, this ends its containers. Podman has no daemon."""
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()
        else:
            self("stop", "--all")

    def load(self, tag, layout="official", **options):
        """Makes the image, and returns its id. `options` are those of `write_image`."""
        with tempfile.NamedTemporaryFile(dir=self.folder) as archive:
            image_id = write_image(archive.name, tag, layout, **options)
            self("load", "--input", archive.name)
        return image_id

    def trust(self, address):
        """A registry without TLS. Docker trusts each one on loopback."""
        settings = self.folder / _REGISTRIES
        if settings.exists() and address not in settings.read_text():
            settings.write_text(f"{settings.read_text()}[[registry]]\nlocation = '{address}'\ninsecure = true\n")

    def containers(self):
        """The ids of all, running or not."""
        return self("ps", "--all", "--quiet").split()

    def calls(self):
        """Each command line so far."""
        return (self.folder / "calls").read_text().splitlines()

    def destroy(self):
        with suppress(AssertionError):
            for container in self.containers():
                self("rm", "--force", container)
        if self._daemon:
            self.stop()
        cgroups.destroy(self.folder.name)
        points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
        for point in sorted((each for each in points if each.startswith(f"{self.folder}/")), reverse=True):
            subprocess.run(["umount", "--lazy", point], check=False)
        shutil.rmtree(self.folder)


class Registry:
    """On loopback, without TLS. With `login`, it wants USER and PASSWORD."""

    def __init__(self, folder, login=False):
        self.address = f"127.0.0.1:{free_port()}"
        settings = {"version": "0.1", "http": {"addr": self.address}, "log": {"level": "error"}}
        settings["storage"] = {"filesystem": {"rootdirectory": str(folder / "data")}}
        if login:
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        write_files(folder, {"config.yml": json.dumps(settings), "htpasswd": _HTPASSWD})
        self._uploaded = set()
        self.log = folder / "log"  # has a line for each request
        with open(self.log, "wb") as log:
            self._server = subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log)
        listening = f"0100007F:{int(self.address.partition(':')[2]):04X} 00000000:0000 0A"
        wait_for(lambda: listening in Path("/proc/net/tcp").read_text())

    def _ask(self, method, url, body=None, **headers):
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        request = urllib.request.Request(url, body, {"Authorization": f"Basic {login}", **headers}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.headers

    def _upload(self, repository, file, kind):
        described = {"mediaType": kind, "digest": _digest(file), "size": file.stat().st_size}
        if (repository, described["digest"]) not in self._uploaded:
            place = self._ask("POST", f"{repository}/blobs/uploads/")["Location"]
            with open(file, "rb") as body:
                headers = {"Content-Length": described["size"], "Content-Type": "application/octet-stream"}
                self._ask("PUT", f"{place}&digest={described['digest']}", body, **headers)
            self._uploaded.add((repository, described["digest"]))
        return described

    def publish(self, engine, name, layout="official", **options):
        """Returns the reference and the id of an image that only the registry has. A push would compress it."""
        engine.trust(self.address)
        path, _, tag = name.partition(":")
        repository, oci = f"http://{self.address}/v2/{path}", "application/vnd.oci.image"
        config, layers = _image(layout, **options)
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{oci}.manifest.v1+json",
            "config": self._upload(repository, config, f"{oci}.config.v1+json"),
            "layers": [self._upload(repository, layer, f"{oci}.layer.v1.tar") for layer in layers],
        }
        headers = {"Content-Type": manifest["mediaType"]}
        self._ask("PUT", f"{repository}/manifests/{tag}", json.dumps(manifest).encode(), **headers)
        return f"{self.address}/{name}", _digest(config)

    def stop(self):
        self._server.terminate()
        self._server.wait()


@contextmanager
def own_network():
    """This process, and all that it starts, has only a loopback of its own."""
    libc, network = ctypes.CDLL(None), 0x40000000
    with open("/proc/self/ns/net", "rb") as before:
        if libc.unshare(network):
            pytest.skip("This machine allows no network namespace.")
        try:
            _output("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(before.fileno(), network) == 0


@contextmanager
def running(name, publishes=False):
    try:
        made = Engine(name, publishes)
    except ToolError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    try:
        yield made
    finally:
        made.destroy()


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    with running(request.param) as made, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", made.env["PATH"])
        yield made


@pytest.fixture
def registry(engine, tmp_path):
    made = Registry(tmp_path / "registry")
    engine.trust(made.address)
    yield made
    made.stop()
