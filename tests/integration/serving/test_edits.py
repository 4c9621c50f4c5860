"""status finds a hand edit in any file of the server's vLLM."""

import base64
import hashlib

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests

from tests.support.pack_files import write_files
from tests.support.played_fleet import PlayedFleet
from tests.support.simulated_fleet import SimulatedFleet


@pytest.fixture
def one(fleet_of, request):
    fleet = fleet_of(1, getattr(request, "param", SimulatedFleet))
    fleet.site = with_record(fleet.hosts["node1"].site)
    return fleet


def with_record(site):
    write_files(site, {"vllm/unpatched.py": "A = 1\n", "vllm/spare.py": ""})
    sums = {file: hashlib.sha256(file.read_bytes()).digest() for file in site.glob("vllm/**/*.py")}
    rows = [
        f"{file.relative_to(site)},sha256={base64.urlsafe_b64encode(sha).decode().rstrip('=')},1\n"
        for file, sha in sums.items()
    ]
    write_files(site, {"vllm-0.6.3.dist-info/RECORD": "".join(rows)})
    return site


def drift(fleet):
    run = fleet.play("status")
    found = run.data["nodes"]["node1"]["status"]["drift"]
    return {each["path"].rpartition("/")[2]: each["kind"] for each in found}, bool(run.failed)


def test_an_edit_an_addition_and_a_deletion_fail_status(one):
    one.deploy(1)
    assert drift(one) == ({}, False)
    write_files(one.site, {"vllm/unpatched.py": "A = 2\n", "vllm/entrypoints/mine.py": "", "vllm/notes.txt": ""})
    write_files(one.site, {"vllm/configs/tuned.json": "{}"})
    (one.site / "vllm/spare.py").unlink()
    added = dict.fromkeys(("mine.py", "tuned.json"), "added")
    assert drift(one) == ({"unpatched.py": "edited", "spare.py": "deleted", **added}, True)
    one.play("restart"), one.deploy(2)
    assert drift(one) == ({"unpatched.py": "edited", "spare.py": "deleted", **added}, True)


def test_an_edit_before_the_first_look_and_one_on_top_of_the_vendors_fail_it_too(one):
    write_files(one.site, {"vllm/unpatched.py": "A = 2\n"})
    one.deploy(1)
    write_files(one.site, {"vllm/unpatched.py": "A = 3\n"})
    (one.site / "vllm/spare.py").unlink()
    one.deploy(2)
    assert drift(one) == ({"unpatched.py": "edited", "spare.py": "deleted"}, True)


def test_a_node_that_joins_later_is_taken_as_it_is_found(fleet_of):
    fleet = fleet_of(2, SimulatedFleet)
    fleet.deploy(1, limit=["node2"])
    write_files(with_record(fleet.hosts["node1"].site), {"vllm/unpatched.py": "A = 2\n"})
    fleet.deploy(1)
    assert drift(fleet) == ({"unpatched.py": "found modified"}, False)


@pytest.mark.parametrize(
    ("one", "install"),
    [(SimulatedFleet, "in_place"), pytest.param(PlayedFleet, "beside", marks=pytest.mark.slow)],
    indirect=["one"],
)
def test_what_the_vendor_has_changed_is_shown_and_fails_nothing(one, install):
    write_files(one.site, {"vllm/unpatched.py": "A = 2\n"})
    (one.site / "vllm/spare.py").unlink()
    assert one.deploy(1, vllm_install=install).failed == []
    assert drift(one) == (dict.fromkeys(("unpatched.py", "spare.py"), "found modified"), False)


def test_a_second_look_reads_only_what_has_changed(one, monkeypatch):
    one.deploy(1)
    drift(one)
    paths, read = [], digests.of_file
    monkeypatch.setattr(digests, "of_file", lambda path: paths.append(path.rpartition("/")[2]) or read(path))
    write_files(one.site, {"vllm/spare.py": "B = 1\n"})
    assert drift(one) == ({"spare.py": "edited"}, True)
    assert "spare.py" in paths and "unpatched.py" not in paths
