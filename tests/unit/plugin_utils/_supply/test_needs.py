"""The loop that serves a node's needs, against a node that answers as it is told."""

from types import SimpleNamespace

import pytest
from ansible import constants
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._records import needs
from ansible_collections.fleetops.vllm.plugins.module_utils._records.needs import Need, Needs
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs.loader import Bundle
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply.needs import _Supplier

from tests.support.pack_files import refusal


@pytest.fixture(autouse=True)
def _run(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DEFAULT_LOCAL_TMP", str(tmp_path))


def supply(node):
    line = SimpleNamespace(find=str, say=print, task_vars={})
    return _Supplier(line, lambda asked: needs.answer(lambda: node(asked)), Bundle([], {}, [], [], []), None).answer()


def test_a_need_that_comes_back_is_an_error():
    assert refusal(supply, lambda asked: Needs(Need.RUNTIME, "It has gone.")) == "It has gone."


def test_after_a_script_has_failed_for_all_each_other_node_runs_its_own():
    def node(asked):
        if "sharing" not in asked:
            return Needs(Need.SCRIPT, "", "key")
        if asked["sharing"]:
            raise FleetError("The script exited with 1.")
        return {"ran": "its own"}

    assert refusal(supply, node) == "The script exited with 1."
    assert supply(node) == {"ran": "its own"}
