"""What Galaxy runs on an upload, on the built tarball."""

import os
import re
import sys
import tarfile
import tokenize
from pathlib import Path
from types import SimpleNamespace

import pytest
from ansible_test._internal.python_requirements import get_venv_packages

from tests.support import clones
from tests.support.pack_files import write_files
from tools import environments, python38

# ansible-test installs an environment for each of these, which takes minutes. `make test STAGES=sanity-full` has them.
SLOW = "ansible-doc changelog import pep8 pylint runtime-metadata validate-modules yamllint".split()  # noqa: SIM905
FULL = bool(os.environ.get("FLEETOPS_FULL_SANITY"))
# It takes its pip bootstrap from a cache, or else from Ansible's own server. This one needs only the package index.
GET_PIP = """
import ensurepip, glob, os, runpy, sys
sys.path[:0] = glob.glob(os.path.join(os.path.dirname(ensurepip.__file__), "_bundled", "pip-*.whl"))
words = [word for word in sys.argv[1:] if word not in ("--no-setuptools", "--no-wheel")]
sys.argv[1:] = ["install", "--ignore-installed", *words]
runpy.run_module("pip", run_name="__main__")
"""
IGNORES = sorted(Path(__file__).parent.glob("ignore-*.txt"))


@pytest.fixture(scope="module")
def tarball(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    return clones.build(clones.repository(folder / "checkout"), folder)


def test_galaxy_importer_has_nothing_to_say(tarball, tmp_path):
    programs = environments.programs("packaging")
    env = {**clones.environment(tmp_path, programs), "GALAXY_IMPORTER_ANSIBLE_LOCAL_TMP": str(tmp_path / "tmp")}
    env["GALAXY_IMPORTER_RUN_ANSIBLE_LINT"] = str(FULL)  # it has a stage of its own, with stricter settings
    output = clones.run(programs / "python", "-m", "galaxy_importer.main", tarball, cwd=tmp_path, env=env)
    assert (tmp_path / "importer_result.json").exists()
    findings = re.findall(r"^(?:WARNING|ERROR): (?!Ignore files skip).*", output, re.MULTILINE)
    assert not findings, "\n".join(findings)


def test_ansible_test_sanity(tarball, tmp_path):
    collection = tmp_path / "ansible_collections" / "fleetops" / "vllm"
    with tarfile.open(tarball) as archive:
        archive.extractall(collection, filter="data")
    # It tries every Python on PATH, also a pyenv shim that refuses to run.
    pythons = [sys.executable, *filter(None, [os.environ.get(python38.VARIABLE)])]
    path = os.pathsep.join([*(os.path.dirname(python) for python in pythons), os.defpath])
    skipped = [] if FULL else [f"--skip-test={name}" for name in SLOW]
    env = {**clones.environment(tmp_path), "PATH": path}
    if FULL:
        env["HOME"] = str(clones.ROOT / ".local" / "cache" / "ansible-test")
        version = get_venv_packages(SimpleNamespace(version="default"))["pip"].replace(".", "_")
        write_files(Path(env["HOME"]), {f".ansible/test/cache/get_pip_{version}.py": GET_PIP})
    clones.run("ansible-test", "sanity", "--color=no", *skipped, cwd=collection, env=env)


@pytest.mark.parametrize("file", IGNORES, ids=lambda file: file.name)
def test_only_the_licence_rule_is_ignored_and_for_every_module(file):
    modules = sorted(module.relative_to(clones.ROOT) for module in clones.ROOT.glob("plugins/modules/*.py"))
    reason = "validate-modules:missing-gplv3-license # the collection is Apache-2.0"
    assert file.read_text().splitlines() == [f"{module} {reason}" for module in modules]


def test_no_shipped_name_is_one_underscore():
    """The commonest finding of ansible-test's pylint, which runs only on request. Write two underscores."""
    found = []
    for file in (*clones.ROOT.glob("plugins/**/*.py"), *clones.ROOT.glob("files/**/*.py")):
        with file.open("rb") as stream:
            found += [f"{file}:{token.start[0]}" for token in tokenize.tokenize(stream.readline) if token.string == "_"]
    assert not found
