"""The callback `fleetops.vllm.progress`."""

import pytest


@pytest.mark.slow
def test_a_failure_that_a_playbook_rescues_shows_only_its_result(fleet_of):
    run = fleet_of(1).run("verify")
    assert (run.status, run.results) == (2, {"node1": "failed"}), run.output
    assert [word for word in ("included:", "Note the failure") if word in run.output] == []
