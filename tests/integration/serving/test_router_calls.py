"""What a rollout tells the router. tests/integration/test_endpoint.py has what the router makes of it."""

import pytest

pytestmark = pytest.mark.slow


def test_the_router_hears_whether_a_server_will_be_back(trio, monkeypatch):
    stays_out, on_node, answer = [], trio.on_node, trio.answer

    def with_router(host, module, args, check_mode):
        if not module.endswith("router"):
            return on_node(host, module, args, check_mode)
        if args["step"] == "take_out":
            stays_out.append(args["call"].get("stays_out", False))
        return {"changed": False, "msg": ""}

    def told(playbook):
        stays_out.clear()
        return trio.play(playbook, ["node2"], vllm_router_host="node2").results["node2"], stays_out[-1]

    monkeypatch.setattr(trio, "on_node", with_router)
    assert [told("restart"), told("stop")] == [("restarted", False), ("stopped", True)]
    with monkeypatch.context() as wrong:
        wrong.setattr(trio, "answer", lambda port, request: {**answer(port, request), "text": "!!!"})
        assert told("start") == ("failed", True)
    assert [told("start")[0], told("remove")] == ["started", ("removed", True)]
