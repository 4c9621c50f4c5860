import re

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import calls


@pytest.mark.parametrize("operation", calls.OPERATIONS, ids=lambda each: each.__name__)
def test_python_38_can_evaluate_an_operations_annotations(operation):
    assert not re.search(r"\||\b(list|dict|tuple|set)\[", " ".join(operation.__annotations__.values()))


def test_no_two_operations_share_a_name():
    assert len({each.__name__ for each in calls.OPERATIONS}) == len(calls.OPERATIONS)
