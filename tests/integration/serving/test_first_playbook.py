"""A deploy need not be the first of today's playbooks on a node that a released collection has deployed to."""

import pytest

from tests.integration.serving.test_stored_state import (
    COMMON,
    deployed,
    in_place,
    old_deploy,
    releases,
    results,
    version,
)
from tests.support import released

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("commit", [released.COMMIT, released.SECOND])
def test_any_playbook_may_be_the_first_to_come(fleet_of, commit):
    fleet = deployed(fleet_of, commit, [in_place, in_place])
    variables = version(fleet, 1)
    served = old_deploy(fleet, variables)
    assert results(fleet.play("verify", **variables)) == {"verified"}
    assert [run["verb"] for run in fleet.play("history").data["history"]] == ["deploy"]
    assert results(fleet.play("restart", check_mode=True, **COMMON)) == {"would change"}
    assert results(fleet.play("restart", ["node1"], **COMMON)) == {"restarted"}
    assert results(fleet.play("stop", ["node2"])) == {"stopped"}
    assert "was stopped by" in fleet.hosts["node2"].launcher("start").stderr
    assert results(fleet.play("start", ["node2"], **COMMON)) == {"started"}
    again = fleet.play("deploy", **variables)
    assert (results(again), releases(again)) == ({"unchanged"}, served)
