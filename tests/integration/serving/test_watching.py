"""A rollout's calls grow with the fleet, and it still finds a server that dies long after its turn."""

import glob
import os
import signal
import subprocess
from collections import Counter
from contextlib import suppress

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import processes

from tests.support.fleet import Run, release_pack, wait_for
from tests.support.simulated_fleet import SimulatedFleet

pytestmark = pytest.mark.slow


@pytest.fixture
def ten(fleet_of):
    fleet = fleet_of(10, SimulatedFleet)
    fleet.deploy(1, vllm_batch_size=10)
    fleet.events.clear()
    return fleet


@pytest.mark.parametrize(("minimum", "most"), [(0, 8), (5, 10)])
def test_the_first_node_gets_no_more_calls_for_all_those_that_follow(ten, minimum, most):
    assert not ten.deploy(2, vllm_min_available=minimum).failed
    assert max(Counter(host for host, __ in ten.events).values()) <= most


@pytest.mark.parametrize(
    ("fate", "result"), [("dies", "rolled back"), ("freezes", "rolled back"), ("is cut off", "unreachable")]
)
def test_the_first_server_is_missed_before_the_next_turn(ten, fate, result):
    strikes = {
        "dies": lambda: ten.servers.pop("node1"),
        "freezes": lambda: setattr(ten.servers["node1"], "frozen", True),
        "is cut off": lambda: ten.unreachable.add("node1"),
    }
    ten.once("after", "node5", "switch", strikes[fate])
    assert list(ten.deploy(2).results.values()) == [result, *["deployed"] * 4, *["held"] * 5]


def test_a_node_whose_sentries_never_last_is_looked_at_after_each_turn(ten):
    ten.after = lambda host, what: ten.sentries.clear()
    ten.deploy(2)
    assert (ten.events.count(("node1", "stand sentry")), ten.events.count(("node1", "settle"))) == (5, 10)


def sentries(fleet):
    """The processes on the controller that hold a post."""
    posts = {str(path) for path in (fleet.folder / "tmp").rglob("post-*")}
    return {int(link.split("/")[2]) for link in glob.glob("/proc/[0-9]*/fd/*") if target_of(link) in posts}


def target_of(link):
    with suppress(OSError):
        return os.readlink(link)


@pytest.mark.long
def test_under_ansible_a_sentry_outlives_its_task_and_ends_with_the_run(fleet_of):
    fleet = fleet_of(6)
    first, fourth = fleet.hosts["node1"], fleet.hosts["node4"]
    command = fleet.command("deploy", vllm_packs=[release_pack(fleet.folder / "pack")])
    with subprocess.Popen(command, **fleet.options()) as playbook:
        wait_for(lambda: fourth.service().get("phase") == "started", timeout=600)
        standing = sentries(fleet)
        os.kill(first.debug()["pid"], signal.SIGKILL)
        run = Run(subprocess.CompletedProcess(command, 0, playbook.communicate()[0]))
    assert len(standing) == 2, run.output  # the third has too few turns after it
    assert (run.results["node1"], run.results["node6"]) == ("stopped", "held"), run.output
    wait_for(lambda: not any(map(processes.get, standing)), timeout=10)
