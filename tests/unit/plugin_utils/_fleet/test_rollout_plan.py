import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._fleet import rollout

from tests.support.pack_files import refusal

EVERYTHING = ["rehearse", "start", "verify"]


def staged(kind="a", todo=EVERYTHING, kernels=(), cached=()):
    kernels = [{"key": key, "built": key in cached} for key in kernels]
    return {"staged": {"kind": kind, "todo": todo, "kernels": kernels, "cached": list(cached)}}


def plan(nodes, budget=0, batch_size=1, **options):
    return rollout.plan(nodes, None, budget, batch_size, **{"lost": [], "prepare": True, "roll": True, **options})


def test_one_canary_of_each_kind_and_no_part_for_nodes_that_are_right():
    planned = plan({"1": staged(todo=[]), "2": staged(), "3": staged(), "4": staged("b")})
    assert (planned["preparing"], planned["canaries"]) == (["2", "3", "4"], ["2", "4"])
    assert sorted(planned["testers"]) == ["2", "4"]


def test_failures_add_up_across_batches():
    nodes = {name: staged() for name in "1234"}
    planned = plan(nodes, budget="1")
    assert planned["canaries"] == ["1", "2"]
    planned = rollout.advance({"1": {**nodes["1"], "failure": "x"}}, planned, lost=[])
    planned = rollout.advance({"2": {**nodes["2"], "done": True}}, planned, lost=[])
    assert (planned["halted"], planned["proven"], planned["rest"]) == (False, ["a"], ["3", "4"])
    planned = rollout.advance({}, planned, lost=["3"])
    assert (planned["halted"], planned["failed"], planned["rest"]) == (True, ["1", "3"], [rollout.NOBODY])


def test_a_failure_in_preparation_halts_everything_at_the_default_budget():
    planned = plan({"1": staged(), "2": {"failure": "x"}})
    assert planned["preparing"] == planned["canaries"] == planned["rest"] == [rollout.NOBODY]


def test_a_rehearsal_alone_rolls_nothing():
    planned = plan({"1": staged()}, roll=False)
    assert (planned["preparing"], planned["canaries"]) == (["1"], [rollout.NOBODY])


def test_a_node_that_has_a_kernel_gives_it_to_a_new_one():
    planned = plan({"old": staged(todo=[], kernels=["k"], cached=["k"]), "new": staged(kernels=["k", "alone"])})
    assert (planned["donors"], planned["shared"], planned["preparing"]) == ({"old": ["k"]}, ["k"], ["old", "new"])


def test_percentages_round_down_and_a_batch_has_at_least_one_node():
    planned = plan({str(number): staged() for number in range(7)}, budget="30%", batch_size="10%")
    assert (planned["budget"], planned["batch_size"]) == (2, 1)


@pytest.mark.parametrize("options", [{"budget": -1}, {"budget": "some"}, {"batch_size": 0}, {"batch_size": 1.5}])
def test_a_bad_number_is_refused(options):
    assert "Give a whole number" in refusal(plan, {}, **options)


@pytest.mark.parametrize(
    ("wanted", "continues"),
    [({"1": "new", "2": "new"}, True), ({"1": "newer", "2": "newer"}, False), ({"1": "new", "2": "other"}, False)],
)
def test_a_run_that_finishes_the_latest_deploy_takes_its_label(wanted, continues):
    took = {"1": {"label": "b", "time": 2, "release": "new"}, "2": {"label": "a", "time": 1, "release": "old"}}
    nodes = {host: staged(todo=EVERYTHING * (took[host]["release"] != wanted[host])) for host in took}
    for host, node in nodes.items():
        node["staged"].update(release=wanted[host], latest=took[host])
    assert (plan(nodes)["label"] == "b") == continues


def history(*deploys, attempt=None):
    listed = [{"label": label, "time": time, "undone": label.startswith("undone")} for label, time in deploys]
    return {"status": {"history": listed, "attempt": attempt}}


@pytest.mark.parametrize(
    ("nodes", "after", "before"),
    [
        ([history(("a", 1), ("b", 2)), history(("a", 1))], 1, 2),
        ([history(("a", 1), ("b", 2), ("undone", 3))], 1, 2),
        ([history(("a", 1), ("b", 2)), history(("a", 1), ("b", 3))], 1, 2),
        ([history(("a", 1), ("b", 2), ("a", 3))], 2, 3),
        ([history(("a", 1), attempt={"label": "died", "time": 2})], 1, 2),
    ],
)
def test_rollback_returns_to_just_before_the_latest_label(nodes, after, before):
    assert after < rollout.rollback_time(dict(enumerate(nodes)), None) < before


def test_rollback_without_a_deploy_is_refused():
    assert "No node has a deploy" in refusal(rollout.rollback_time, {"1": history(("as-found", 0))}, None)
