"""The phases and the history of one server, without any file or process."""

import re
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._records import phases
from ansible_collections.fleetops.vllm.plugins.module_utils._records.phases import Move, Phase
from ansible_collections.fleetops.vllm.plugins.module_utils._records.service import Act, Attempt, Intent, read_service
from ansible_collections.fleetops.vllm.plugins.module_utils._slot import history, slot
from ansible_collections.fleetops.vllm.plugins.module_utils._slot.slot import Slot
from ansible_collections.fleetops.vllm.plugins.module_utils._store import releases
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.pack_files import refusal
from tests.support.records import release


class Node(Slot):
    def switch(self, release_id, intent=Intent.DEPLOY, time=0, as_of=None, rejects=False):
        act = Act(intent, self.service.checkpoint.act if rejects else f"{intent.value} {release_id}", time, release_id)
        record = releases.save(self.store, release(release_id))
        self.begin(Attempt(intent, act.id, release_id, record, as_of=as_of), act, [], rejects)
        self.stop(successor=None)
        self.commit(release(release_id), True, lambda: self.store.save(self.state))
        self.start(None)

    def finish(self, release_id, *arguments, **options):
        self.switch(release_id, *arguments, **options)
        self.verify(release_id, None)
        self.serve(release_id)

    def standing(self):
        """As the next call would read it."""
        return [deploy.release for deploy in history.standing(Slot(self.store).service.history)]


@pytest.fixture
def node(tmp_path):
    node = Node(Store(str(tmp_path)))
    node.finish("v1", time=10)
    return node


def test_the_only_way_into_service_leads_through_verify():
    def sources(phase):
        return {move for move, table in phases.MOVES.items() for old, new in table.items() if old != new == phase}

    assert (sources(Phase.IN_SERVICE), sources(Phase.VERIFIED)) == ({Move.SERVE}, {Move.VERIFY})
    assert list(phases.MOVES[Move.SERVE]) == [Phase.VERIFIED]


@pytest.mark.parametrize("move", [Move.LEAVE, Move.STOP])
@pytest.mark.parametrize("phase", [Phase.COMMITTED, Phase.STARTED])
def test_an_unverified_release_stays_known_as_one(phase, move):
    assert phases.after(phase, move).is_unverified


def test_an_illegal_move_is_refused_and_changes_nothing(node):
    assert "phase is 'in service', from which it cannot commit" in refusal(node.commit, release("v2"), True, None)
    node.switch("v2")
    assert "phase is 'started', from which it cannot return to service" in refusal(node.serve, "v2")
    assert "Is another deploy running?" in refusal(node.verify, "v1", None)
    assert Slot(node.store).service == node.service


def test_nothing_but_the_slot_moves_a_phase():
    plugins = Path(slot.__file__).parents[2]
    movers = {file.name for file in plugins.rglob("*.py") if re.search(r"\bMove\.[A-Z]", file.read_text())}
    assert movers == {"phases.py", "slot.py"}


def test_a_deploy_enters_the_history_only_once_it_is_verified(node):
    node.switch("v2", time=20)
    assert (node.standing(), node.service.last_good, node.latest.release) == (["v1"], "v1", "v2")
    node.verify("v2", None)
    node.verify("v2", None)
    assert (node.standing(), node.service.checkpoint.last_good) == (["v1", "v2"], "v1")


def test_a_deploy_from_a_clock_that_is_behind_is_still_the_latest(node):
    node.finish("v2", time=5)
    assert node.standing() == ["v1", "v2"]


def test_a_restart_is_no_deploy_and_cannot_take_back_the_one_before(node):
    node.finish("v1", time=20)
    assert (node.standing(), node.service.checkpoint.is_settled) == (["v1"], True)


def test_the_stored_intent_decides_what_verifying_does(node):
    node.finish("v2", time=20)
    node.switch("v1", Intent.ROLLBACK, as_of=19)
    later = Node(node.store)
    later.verify("v1", None)
    assert later.standing() == ["v1"]


@pytest.mark.parametrize("is_verified", [False, True])
def test_a_revert_leaves_the_history_as_it_was_and_until_then_the_deploy_to_undo(node, is_verified):
    (node.finish if is_verified else node.switch)("v2", time=20)
    node.switch("v1", Intent.REVERT, rejects=is_verified)
    assert (node.service.last_good, node.unfinished.release) == ("v1", "v2")
    node.verify("v1", {"tokens_per_second": 1})
    assert (node.standing(), node.unfinished, node.service.speeds) == (["v1"], None, {})


def test_the_release_before_the_latest_is_always_kept(node):
    node.finish("v2", time=20), node.finish("v3", time=30)
    assert (node.records_to_keep(1), node.records_to_keep(3)) == ({"v2", "v3"}, {"v1", "v2", "v3"})


def test_the_first_releases_state_opens_with_its_attempt_and_in_the_order_that_the_node_saw():
    deploys = [{"label": name, "time": time, "release": name, "undone": False} for name, time in zip("abc", (9, 4, 20))]
    stored = {"release": "c", "phase": "started", "last_good": "b", "installed": None, "started_at": 0, "speeds": {}}
    stored |= {"history": deploys[:2], "attempt": deploys[2]}
    service = read_service({"format": 1, "service": stored}, "state.json")
    assert [(deploy.id, deploy.time) for deploy in service.history] == [("9.000", 9), ("4.000", 9.001)]
    assert (service.attempt.intent, service.attempt.deploy.label) == (Intent.DEPLOY, "c")
