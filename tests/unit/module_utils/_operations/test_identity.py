import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import identity
from ansible_collections.fleetops.vllm.plugins.module_utils._records.release import PackUsed

from tests.support.records import release, server


def test_the_id_hashes_exactly_what_the_first_release_hashed():
    """Any other value restarts every fleet at an upgrade of the collection."""
    described = {
        **dict.fromkeys(("model_id", "unit")),
        **{"manager": "process", "name": "n", "user": "u", "groups": [], "argv": ["/usr/bin/python3"], "args": {}},
        **{"host": "127.0.0.1", "port": 1, "reuses_address": True, "allow_unauthenticated": False, "commands": {}},
        **{"model": "org/name", "stop_timeout": 9},
    }
    hashed = {
        **{name: [] for name in ("blobs", "kernels", "imports", "checks", "pack_checks", "forbid_log", "packs")},
        **{"id": "", "owner": "service", "roots": {}, "server": described, "env": {}},
        **{"root": None, "kind": "", "platform": "cpu"},
    }
    described_more = release("x", blobs=["b"], imports=["i"], packs=[PackUsed("p", "commit", "digest")])
    assert identity.release_id(described_more) == digests.of_value(hashed)[:12]

    checked = release(checks=[{"name": "a"}], forbid_log=["b"], require_log=["c"])
    assert identity.release_id(checked) == identity.release_id(release())
    as_first = digests.of_value({**hashed, "checks": [{"name": "a"}], "forbid_log": ["b"]})[:12]
    assert identity.release_id(release(), checked_like=checked) == as_first


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        (release(server=server(port=2, host="10.0.0.2"), env={"CUDA_VISIBLE_DEVICES": "4", "PYTHONPATH": "/x"}), True),
        (release(server=server(args={"dtype": "half"})), False),
        (release(server=server(model_id="other")), False),
        (release(env={"OMP_NUM_THREADS": "1"}), False),
        (release(packs=[PackUsed("p", None, "digest")]), False),
    ],
)
def test_places_are_no_part_of_a_configuration(other, is_same):
    assert (identity.configuration(other) == identity.configuration(release())) == is_same
