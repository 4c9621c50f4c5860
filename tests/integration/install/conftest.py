import pytest

from tests.support import clones
from tests.support.fleet import Fleet
from tests.support.pack_files import write_files

LITTER = (".local/venv/bin/python", ".venv/bin/python", "venv/bin/python", "old.tar.gz", "plugins/.mypy_cache/x")


@pytest.fixture(scope="package")
def checkout(tmp_path_factory):
    """A clone that someone has worked in."""
    checkout = clones.clone(tmp_path_factory.mktemp("checkout"))
    write_files(checkout, dict.fromkeys([*LITTER, "plugins/__pycache__/x.pyc"], ""))
    return checkout


@pytest.fixture(scope="package")
def tarball(checkout, tmp_path_factory):
    return clones.build(checkout, tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="package")
def home(tarball, tmp_path_factory):
    """A user's ANSIBLE_HOME, with the tarball installed."""
    home = tmp_path_factory.mktemp("home")
    clones.install(tarball, home)
    return home


@pytest.fixture
def host(tmp_path):
    fleet = Fleet(tmp_path, 1)
    yield fleet.hosts["node1"]
    fleet.stop()
