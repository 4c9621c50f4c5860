"""A state machine that runs the product's playbooks against a simple model of what each node must serve.

In the model a node is a stack of deploys. A deploy pushes, and a rollback pops the fleet's latest.
"""

import itertools
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.support.simulated_fleet import SimulatedFleet

NODES = ["node1", "node2", "node3"]
STEPS = Counter()

hosts = st.sampled_from(NODES)
subsets = st.one_of(st.just(NODES), st.sets(hosts, min_size=1).map(sorted))
versions = st.sampled_from("1234")
batches = st.integers(1, 3)
labels = st.sampled_from([None, None, "same"])
endings = st.sampled_from(["halt", "undo"])


class Entry(NamedTuple):
    order: int
    version: str


class FleetMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches, self.folder = pytest.MonkeyPatch(), Path(tempfile.mkdtemp(prefix="fleet-model-"))
        self.fleet = SimulatedFleet(self.folder, len(NODES), self.patches)
        self.stacks, self.orders = {name: [] for name in NODES}, itertools.count()
        self.ill, self.token = set(), "first"  # the first are those that the test itself has struck
        self.deploy(NODES, "1", 3, None)
        STEPS["deploy"] -= 1

    def teardown(self):
        self.patches.undo()
        shutil.rmtree(self.folder)

    # The model

    def top(self, name):
        return self.stacks[name][-1].version if self.stacks[name] else None

    def order_for(self, limit, version):
        """Taking the latest deploy to further nodes is no new deploy."""
        latest = max((self.stacks[name][-1] for name in limit if self.stacks[name]), default=None)
        return latest.order if latest and latest.version == version else next(self.orders)

    def push(self, names, order, version):
        for name in names:
            if self.top(name) != version:
                self.stacks[name].append(Entry(order, version))

    def latest(self, limit):
        """The orders of the latest deploy, which is one version that reached each node once."""
        found, seen = [], set()
        for entry in sorted({entry for name in limit for entry in self.stacks[name]}, reverse=True):
            takers = {name for name in limit if entry in self.stacks[name]}
            if found and (entry.version != found[0].version or takers & seen):
                break
            found.append(entry)
            seen |= takers
        return found

    def can_pop(self, limit, entries):
        return bool(entries) and not any(self.stacks[name][0] in entries for name in limit if self.stacks[name])

    def pop(self, limit, entries):
        for name in limit:
            taken = [index for index, entry in enumerate(self.stacks[name]) if entry in entries]
            del self.stacks[name][min(taken, default=len(self.stacks[name])) :]

    def learn(self, allowed):
        """Where chance decides who got how far, take the nodes' word, once it agrees with what they serve."""
        deploys = {
            name: [d for d in self.fleet.slot(name).service.history if d.time and not d.undone] for name in NODES
        }
        times = sorted({deploy.time for each in deploys.values() for deploy in each})
        orders = {time: next(self.orders) for time in times}
        for name in NODES:
            before = self.top(name)
            self.stacks[name] = [Entry(orders[d.time], self.version_of(name, d.release)) for d in deploys[name]]
            assert self.top(name) in (before, *allowed)

    def version_of(self, name, release_id):
        slot = self.fleet.slot(name)
        (root,) = slot.release(release_id).roots.values()
        return Path(slot.store.path("blobs", root["files"]["__init__.py"]["current"]["sha"])).read_text()[-3]

    # Running the product

    def play(self, playbook, limit, is_alone=True, **variables):
        fleet = self.fleet
        given = {**fleet.hooks, "vllm_secret_env": {"TOKEN": self.token}, **variables}
        before, skew = dict(fleet.servers), fleet.node_skew
        # Between acts that share no node, only the nodes' clocks can tell.
        fleet.node_skew *= limit == NODES and not fleet.unreachable
        try:
            run = fleet.play(playbook, limit, **given)
        finally:
            fleet.node_skew = skew
        assert run.failed == run.data["failed"]
        for name, node in run.data["nodes"].items() if is_alone else ():
            server = fleet.servers.get(name)
            if name not in fleet.unreachable and playbook != "remove" and (node["release"] or not node.get("failure")):
                assert (node["health"] == "answers") == fleet.answers(name), run
                assert server is None or node["release"] == server.release, run
            if node["result"] in ("unchanged", "held", "ok"):
                assert server is before.get(name), run
            if node["result"] in ("deployed", "restored", "rolled back"):
                assert fleet.answers(name) and name not in fleet.out, run
            assert node["result"] != "broken", run
        return run

    def run_deploy(self, limit, version, faults="", **variables):
        return self.play("deploy", limit, vllm_packs=[self.fleet.pack(version, faults)], **variables)

    # The rules

    @rule(limit=subsets, version=versions, batch=batches, label=labels)
    def deploy(self, limit, version, batch, label):
        STEPS["deploy"] += 1
        order = self.order_for(limit, version)
        run = self.run_deploy(limit, version, vllm_batch_size=batch, vllm_label=label)
        assert set(run.results.values()) <= {"deployed", "unchanged"}, run
        self.push(limit, order, version)
        if label:  # it keeps a run from continuing a deploy of another name
            self.learn([])
        assert all(self.fleet.servers[name].secrets == {"TOKEN": self.token} for name in limit)

    @rule(
        limit=subsets, fault=st.sampled_from(["nonsense", "crash", "secret"]), batch=batches, budget=st.integers(0, 2)
    )
    def deploy_a_bad_release(self, limit, fault, batch, budget):
        STEPS["bad deploy"] += 1
        fleet, options = self.fleet, {"vllm_batch_size": batch, "vllm_failure_budget": budget}
        if fault == "secret":
            options["vllm_secret_env"] = {"FAKE_FAULTS": "crash"}
        down = [name for name in limit if not fleet.answers(name)]
        fleet.starts.clear()
        run = self.run_deploy(limit, "9", fault, **options)
        tried = [name for name, version in fleet.starts if version == "9"]
        assert tried == [*down, *(name for name in limit if name not in down)][: budget + 1], run
        expected = {
            name: "held" if name not in tried else "rolled back" if self.top(name) else "stopped" for name in limit
        }
        assert run.results == expected

    @rule(limit=subsets, version=versions, victim=hosts, word=st.sampled_from(["out", "in"]), ending=endings)
    def deploy_with_a_hook_that_fails(self, limit, version, victim, word, ending):
        STEPS["failing hook"] += 1
        self.fleet.failing_hooks = [(victim, word)]
        order = self.order_for(limit, version)
        run = self.run_deploy(limit, version, vllm_on_failure=ending)
        has_failed, self.fleet.failing_hooks = not self.fleet.failing_hooks, []
        assert run.failed == [victim] * has_failed, run
        self.conclude(run, limit, order, version, ending, kept=[victim] * (word == "in" and has_failed))

    @rule(limit=subsets, version=versions, victim=hosts, looks=st.integers(0, 2), ending=endings, batch=batches)
    def deploy_a_server_that_dies_later(self, limit, version, victim, looks, ending, batch):
        STEPS["late death"] += 1
        fleet, countdown, order = self.fleet, itertools.count(looks, -1), self.order_for(limit, version)
        has_died = []

        def strike(host, what):
            if (host, what) == (victim, "settle") and next(countdown) == 0:
                has_died.append(fleet.servers.pop(victim))

        if self.top(victim) == version:  # it would revert to the same version, and prove nothing
            return
        fleet.before = strike
        run = self.run_deploy(limit, version, vllm_on_failure=ending, vllm_batch_size=batch)
        fleet.before = lambda host, what: None
        assert run.failed == [victim] * len(has_died), run
        self.conclude(run, limit, order, version, ending, kept=[])

    def conclude(self, run, limit, order, version, ending, kept):
        if run.failed and ending == "undo":
            assert "deployed" not in run.results.values() or all(
                self.top(name) == version for name in limit if run.results[name] == "deployed"
            )
            # What an earlier run brought stays if only a new node has failed, or if nothing else would serve.
            # So does it if this run only restarts servers, as for a new secret: that continues no deploy.
            if any(self.stacks[name] for name in run.failed) and any(self.top(name) != version for name in limit):
                self.pop([name for name in limit if len(self.stacks[name]) > 1], [Entry(order, version)])
        else:
            self.push([name for name in limit if run.results[name] == "deployed" or name in kept], order, version)

    @rule(victim=hosts, ending=endings)
    def restart_with_a_bad_secret(self, victim, ending):
        limit = [name for name in NODES if self.top(name) == self.top(victim)]
        if self.top(victim):
            STEPS["bad restart"] += 1
            run = self.run_deploy(
                limit, self.top(victim), vllm_secret_env={"FAKE_FAULTS": "crash"}, vllm_on_failure=ending
            )
            assert sorted(run.results.values()) == [*["held"] * (len(limit) - 1), "rolled back"], run

    @rule(limit=subsets, batch=batches)
    def roll_back(self, limit, batch):
        STEPS["rollback"] += 1
        entries = self.latest(limit)
        run = self.play("rollback", limit, vllm_batch_size=batch)
        assert (not run.failed) == self.can_pop(limit, entries), run
        if not run.failed:
            self.pop(limit, entries)

    @rule(victim=hosts, repeats=st.integers(1, 3))
    def roll_back_past_an_unreachable_node(self, victim, repeats):
        others = [name for name in NODES if name != victim]
        entries = self.latest(others)
        if not self.can_pop(NODES, entries):
            return
        STEPS["partial rollback"] += 1
        self.fleet.unreachable = {victim}
        self.pop(others, entries)
        for _ in range(repeats):
            assert self.play("rollback", NODES, vllm_failure_budget=1).failed == [victim]
            self.nodes_serve_what_the_model_says()
        self.fleet.unreachable = set()
        assert not self.play("rollback", NODES).failed
        self.pop([victim], entries)

    @precondition(lambda self: all(self.stacks.values()))  # or most steps would meet an empty fleet
    @rule(limit=st.sampled_from([*([name] for name in NODES), NODES[1:], NODES]))
    def remove(self, limit):
        STEPS["removal"] += 1
        assert not self.play("remove", limit).failed
        for name in limit:
            self.stacks[name] = []
            assert not self.fleet.hosts[name].state.exists()

    @rule(limit=subsets, version=versions, after=st.integers(0, 90), then=st.sampled_from(["again", "back", "on"]))
    def kill_a_deploy(self, limit, version, after, then):
        STEPS["killed deploy"] += 1
        fleet, order = self.fleet, self.order_for(limit, version)
        changing = [name for name in limit if self.top(name) != version]
        fleet.starts.clear()
        fleet.killed(after, self.run_deploy, limit, version)
        taken = {name: fleet.slot(name).latest for name in changing}
        begun = [name for name, d in taken.items() if d and d.time and self.version_of(name, d.release) == version]
        is_plain = changing == limit and all(self.stacks[name] for name in limit)
        if then == "back" and begun and is_plain:
            assert not self.play("rollback", limit).failed
        elif then == "on":
            other = "4" if version != "4" else "3"
            assert not self.run_deploy(limit, other).failed
            self.learn([other])
            assert all(self.top(name) == other for name in limit)
        else:
            assert not self.run_deploy(limit, version).failed
            assert all(count <= 2 for count in Counter(fleet.starts).values())
            self.push(limit, order, version)

    @rule(limit=subsets, after=st.integers(0, 70))
    def kill_a_rollback(self, limit, after):
        entries = self.latest(limit)
        if not self.can_pop(limit, entries):
            return
        STEPS["killed rollback"] += 1
        was_killed = self.fleet.killed(after, self.play, "rollback", limit)
        acts = [self.fleet.slot(name).service.rollback for name in limit]
        latest = max(filter(None, acts), key=lambda act: (act.time, act.finished), default=None)
        self.pop(limit, entries)
        has_ended = (
            latest and latest.finished and all(self.top(name) == self.fleet.version_on_disk(name) for name in limit)
        )
        if was_killed and not has_ended:
            assert not self.play("rollback", limit).failed

    @rule(first=versions, second=versions, after=st.integers(0, 25))
    def two_operators_deploy(self, first, second, after):
        STEPS["two operators"] += 1
        countdown, runs = itertools.count(after, -1), []

        def interrupt(host, what):
            if next(countdown) == 0:
                runs.append(self.run_deploy(NODES, second, is_alone=False))

        self.fleet.before = interrupt
        runs.append(self.run_deploy(NODES, first, is_alone=False))
        self.fleet.before = lambda host, what: None
        failures = [node["failure"] for run in runs for node in run.data["nodes"].values() if "failure" in node]
        assert all("The run of operator" in failure for failure in failures), runs
        assert not all(run.failed for run in runs), runs
        self.learn([first, second])
        assert first != second or [self.top(name) for name in NODES] == [first] * 3

    @rule(victim=hosts, freezes=st.booleans())
    def a_server_falls_ill(self, victim, freezes):
        if victim in self.fleet.servers:
            STEPS["illness"] += 1
            self.ill.add(victim)
            self.fleet.servers[victim].frozen = True
            if not freezes:
                del self.fleet.servers[victim]

    @rule(
        controller=st.sampled_from([-86400, -300, 0, 300]),
        nodes=st.sampled_from([-86400, 0]),
        token=st.sampled_from("ab"),
    )
    def clocks_and_secrets_change(self, controller, nodes, token):
        STEPS["skew"] += 1
        self.fleet.controller_skew, self.fleet.node_skew, self.token = controller, nodes, f"token-{token}"

    # After every step

    @invariant()
    def nodes_serve_what_the_model_says(self):
        fleet = self.fleet
        self.ill -= {name for name in NODES if (fleet.answers(name) and name not in fleet.out) or not self.stacks[name]}
        for name, served in zip(NODES, fleet.versions()):
            assert fleet.version_on_disk(name) == self.top(name), (name, self.stacks)
            if name not in self.ill:
                assert served == self.top(name), (name, self.stacks)
                assert not (served and name in fleet.out), name

    @invariant()
    def status_tells_the_truth(self):
        run = self.play("status", NODES)
        assert run.failed == [name for name in NODES if self.stacks[name] and not self.fleet.answers(name)], run


def explore(examples, steps, **options):
    """Returns how many steps of each kind were taken."""
    STEPS.clear()
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    chosen = settings(max_examples=examples, stateful_step_count=steps, **quiet, **options)
    run_state_machine_as_test(FleetMachine, settings=chosen)
    return +STEPS
