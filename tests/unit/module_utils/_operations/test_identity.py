from dataclasses import replace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import differences
from ansible_collections.fleetops.vllm.plugins.module_utils._operations.server import needs_tmp
from ansible_collections.fleetops.vllm.plugins.module_utils._records import identity
from ansible_collections.fleetops.vllm.plugins.module_utils._records.release import PackUsed

from tests.support.records import release, server


def roots(view=None, **files):
    return {"/site/vllm": {"files": files, **({"view": view} if view else {})}}


@pytest.mark.parametrize(
    "other",
    [
        {"id": "x", "blobs": ["b"], "imports": ["i"], "packs": [PackUsed("p", "commit", "digest")]},
        {"checks": [{"name": "a"}], "forbid_log": ["b"], "require_log": ["c"]},
        {"platform": "amd", "kind": "amd-2", "server": server(groups=["render"])},
        {"server": server(args={"read": "better"}, needs_tmp=True)},
    ],
)
def test_what_only_describes_or_judges_a_release_makes_no_other(other):
    assert identity.is_same(replace(release(), **other), release())
    assert identity.new_id(replace(release(), **other)) == identity.new_id(release())


@pytest.mark.parametrize(
    "other",
    [
        {"env": {"A": "1"}},
        {"kernels": ["key"]},
        {"locked": {"vllm": "1"}},
        {"contents": {"model": "tuned"}},
        {"further_contents": {"model": "a head"}},
        {"roots": roots(a="1"), "packed": "other"},
        *({"server": server(**each)} for each in ({"port": 2}, {"argv": ["x"]}, {"user": "v"}, {"hang_timeout": 1})),
    ],
)
def test_what_decides_an_answer_makes_another_release(other):
    assert not identity.is_same(replace(release(), **other), release())
    assert identity.new_id(replace(release(), **other)) != identity.new_id(release())


def test_a_kernel_counts_by_its_key_and_a_view_by_its_files():
    built = release(roots=roots("/views/1", a="1", so="first"), kernels=["key"], packed="a")
    assert identity.is_same(built, replace(built, roots=roots("/views/2", a="1", so="second")))
    unknown = replace(built, packed="")
    assert identity.is_same(unknown, replace(built, roots=roots("/views/2", a="1", so="first")))
    assert not identity.is_same(unknown, replace(unknown, roots=roots("/views/1", a="2", so="first")))
    assert not identity.is_same(unknown, replace(built, roots=roots(a="1", so="first")))


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        (release(server=server(port=2, host="10.0.0.2"), env={"CUDA_VISIBLE_DEVICES": "4", "PYTHONPATH": "/x"}), True),
        (release(server=server(args={"dtype": "half"})), False),
        (release(server=server(model="org/other")), False),
        (release(contents={"model": "tuned"}), False),
        (release(env={"OMP_NUM_THREADS": "1"}), False),
        (release(packs=[PackUsed("p", None, "digest")]), False),
    ],
)
def test_places_are_no_part_of_a_configuration(other, is_same):
    assert (differences.configuration(other) == differences.configuration(release())) == is_same


def test_a_server_needs_the_nodes_tmp_if_it_lives_there_or_uses_ray():
    assert [needs_tmp({}, [used]) for used in ("/opt/site", "/tmp/site", "/var/tmp/m")] == [False, True, True]
    assert needs_tmp({"distributed-executor-backend": "ray"}, [])
