import ipaddress

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import ports
from ansible_collections.fleetops.vllm.plugins.module_utils._engine import progress
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import evidence

from tests.support.records import server


@pytest.mark.parametrize(
    ("asked", "listening", "wrong"),
    [("127.0.0.1", "127.0.0.1", False), ("127.0.0.1", "0.0.0.0", True), ("0.0.0.0", "::", False), ("::", "::1", True)],
)
def test_the_listening_address_must_be_the_one_asked_for(monkeypatch, asked, listening, wrong):
    monkeypatch.setattr(ports, "listeners", lambda *_: [ports.Listener(ipaddress.ip_address(listening), "1")])
    assert bool(list(evidence.address_problems(server(host=asked)))) == wrong


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ('vllm:num_requests_running{a="x y"} 2.0\nvllm:num_requests_waiting 1\nvllm:num_requests_waiting_by{} 9\n', 3),
        ("# TYPE vllm:num_requests_running gauge\n", 0),
        ("python_info 1\n", None),
    ],
)
def test_requests_in_flight_are_counted_by_exact_names(metrics, expected):
    assert progress.in_flight(metrics) == expected
