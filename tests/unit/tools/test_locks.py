"""Every lock installs on every Python that the README names, and the demo's locks hold no development tool."""

import re
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tools import environments, prerequisites, runtimes
from tools.layout import CHECKOUT, CONTROLLER, LOCKS, RUNTIME_LOCKS, VENDOR_VENV

NAMES = sorted(source.stem for source in LOCKS.glob("*.in"))
INSTALLED = {"ansible": CONTROLLER, "controller": CONTROLLER, "vendor": VENDOR_VENV, "vendor-tests": VENDOR_VENV}


def pins(lock):
    """Each package's version, and the Pythons that it accepts."""
    __, *lines = (LOCKS / f"{lock}.txt").read_text().splitlines()
    found = [re.fullmatch(r"([\w.-]+)==([\w.]+)  # Python (?:any|(.+))", line) for line in lines]
    assert found and all(found), f"{lock}.txt was edited. Run `make lock`."
    return {canonicalize_name(match[1]): (match[2], SpecifierSet(match[3] or "")) for match in found}


def asked(path):
    return set(map(canonicalize_name, re.findall(r"^\w[\w.-]*", path.read_text(), re.MULTILINE)))


def releases(lock):
    return [f"{series}.{patch}" for series in environments.pythons(lock) for patch in range(30)]


def test_the_readme_names_the_pythons_that_the_locks_are_for():
    assert f"Python {' or '.join(prerequisites.PYTHONS)}" in " ".join((CHECKOUT / "README.md").read_text().split())


@pytest.mark.parametrize("lock", NAMES)
def test_every_pin_accepts_every_release_of_python(lock):
    refused = {
        name: [each for each in releases(lock) if each not in pythons] for name, (__, pythons) in pins(lock).items()
    }
    assert {name: pythons for name, pythons in refused.items() if pythons} == {}


@pytest.mark.parametrize("lock", INSTALLED)
def test_a_lock_agrees_with_its_packages_own_metadata(lock):
    """pip resolves under one Python's markers, so what a package needs only on another could be left out."""
    (site,) = INSTALLED[lock].glob("lib/python*/site-packages")
    installed = {canonicalize_name(each.name): each for each in distributions(path=[str(site)])}
    locked = pins(lock)
    for name, (version, pythons) in locked.items():
        package = installed[name]
        assert Version(package.version).public == version, name
        assert SpecifierSet(package.metadata.get("Requires-Python", "")) == pythons, name
        for needed in map(Requirement, package.requires or []):
            conditional = needed.marker and "python" in str(needed.marker)
            for python in releases(lock) if conditional else ():
                markers = {"python_version": python.rpartition(".")[0], "python_full_version": python, "extra": ""}
                if needed.marker.evaluate(markers):
                    assert locked[canonicalize_name(needed.name)][0] in needed.specifier, (name, python)


@pytest.mark.parametrize("lock", NAMES)
def test_every_requirement_is_locked(lock):
    assert asked(LOCKS / f"{lock}.in") - pins(lock).keys() == set()


def test_the_demo_gets_the_collections_libraries_and_no_development_tool():
    assert asked(CHECKOUT / "requirements.txt") <= pins("ansible").keys()
    assert asked(LOCKS / "controller.in") & pins("ansible").keys() == set()
    assert asked(LOCKS / "vendor-tests.in") & pins("vendor").keys() == set()


@pytest.mark.parametrize("series", runtimes.SERIES)
def test_a_runtimes_lock_has_its_vllm_and_a_hash_for_every_wheel(series):
    __, *lines = runtimes.lock(series).read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==\S+( --hash=sha256:[0-9a-f]{64})+", line)] == []
    assert runtimes.lock(series).with_suffix(".in").read_text().split()[0] in [line.split()[0] for line in lines]
    assert asked(runtimes.lock(series)) & asked(RUNTIME_LOCKS / "excludes") == set()
