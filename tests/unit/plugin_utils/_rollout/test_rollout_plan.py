"""tests/integration/serving/test_order.py has the order of turns."""

from ansible_collections.fleetops.vllm.plugins.module_utils._operations.todo import Kernel, Prepared
from ansible_collections.fleetops.vllm.plugins.module_utils._records.phases import Phase
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.snapshot import Health, Snapshot
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.settings import Settings
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import plan as planning
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout.outcome import Failure, Outcome, Progress

SERVING = Snapshot("old", Phase.IN_SERVICE, Health.ANSWERS)


def staged(host, kind="a", todo=("rehearse", "start", "verify"), kernels=(), cached=()):
    needed = [Kernel(key, key, built=key in cached) for key in kernels]
    prepared = Prepared("new", "old", list(todo), [], [], SERVING, kind, kernels=needed, cached=list(cached))
    progress = Progress.WAITING if todo else Progress.IDLE
    return Outcome(host, progress=progress, snapshot=SERVING, prepared=prepared)


def plan(nodes, **settings):
    made = planning.Plan()
    planning.make(made, nodes, Settings("/", None, {}, 1, 1, **settings), check_mode=False)
    return made


def turns(made, nodes):
    while moving := planning.next_turn(made, nodes):
        yield [node.host for node in moving]
        for node in moving:
            node.progress = Progress.DONE


def test_one_canary_of_each_kind_and_no_part_for_nodes_that_are_right():
    nodes = [staged("1", todo=[]), staged("2"), staged("3"), staged("4", "b"), staged("5", "b")]
    made = plan(nodes, batch_size="9")
    assert (sorted(made.testers), list(turns(made, nodes))) == (["2", "4"], [["2"], ["4"], ["3", "5"]])


def test_a_failure_in_preparation_halts_everything_at_the_default_budget():
    nodes = [staged("1"), Outcome("2", progress=Progress.ENDED, failure=Failure("x"))]
    assert not planning.has_work(plan(nodes), nodes)


def test_a_rehearsal_alone_rolls_nothing():
    nodes = [staged("1")]
    made = plan(nodes, rehearse_only=True)
    assert (planning.has_work(made, nodes), list(turns(made, nodes))) == (True, [])


def test_a_node_that_has_a_kernel_gives_it_to_a_new_one():
    made = plan([staged("old", todo=[], kernels=["k"], cached=["k"]), staged("new", kernels=["k", "alone"])])
    assert (made.donors, made.shared) == ({"old": ["k"]}, ["k"])


def test_percentages_round_to_the_safe_side_and_a_batch_has_at_least_one_node():
    made = plan([staged(str(n)) for n in range(7)], failure_budget="30%", batch_size="10%", min_available="30%")
    assert (made.budget, made.batch_size) == (2, 1)
    nodes = [staged(str(n)) for n in range(7)]
    assert list(map(len, turns(plan(nodes, batch_size="100%", min_available="30%"), nodes))) == [1, 7 - 3, 2]


def test_the_queue_of_turns_nests_only_a_few_levels_deep():
    nodes = [staged(str(number)) for number in range(200)]
    made, levels = plan(nodes), 0
    remaining = turns(made, nodes)
    is_moving = next(remaining)
    while is_moving:
        levels += 1
        for _ in range(planning.turns_ahead(made)):
            is_moving = next(remaining, None)
    assert (levels, made.turns) == (8, 200)
