"""Draining a real uvicorn behind the guard, and one that was started without it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._launcher import draining

from tests.support.fleet import wait_for
from tests.support.guarded import KEY, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def drained(server, timeout=60, hang=60):
    limits = draining.Limits(timeout, hang)
    return draining.drained(server.described, KEY, server.store.path("run"), [server.pid], limits)


def drain(server, **limits):
    with drained(server, **limits) as notes:
        return notes


def held(server, pool, path="/hold"):
    """A request that ends only once the server is told to let go."""
    answer = pool.submit(server.ask, "POST", path, f"Bearer {KEY}")
    wait_for(lambda: "hold" in server.ask("GET", "/metrics")[1])
    return answer


def test_an_admitted_request_ends_while_new_ones_and_the_health_check_are_turned_away(tmp_path, pool):
    with serving(tmp_path) as server:
        answer, notes = held(server, pool), pool.submit(drain, server)
        wait_for(lambda: server.ask("GET", "/health")[0] == 503)
        assert server.ask("POST", "/sleep", f"Bearer {KEY}")[0] == 503
        assert server.ask("POST", "/sleep")[0] == 401
        assert server.ask("GET", "/metrics") == (200, ["hold"])
        assert draining.is_under_way(server.store.path("run")) and not notes.done()
        (tmp_path / "let-go").touch()
        assert (answer.result()[0], notes.result()) == (200, [])
        assert server.ask("GET", "/health")[0] == 200  # a drain that no stop follows leaves it open


def test_a_request_that_outlasts_the_patience_for_a_hang_is_waited_for_while_the_engine_answers(tmp_path, pool):
    with serving(tmp_path) as server:
        answer, notes = held(server, pool), pool.submit(drain, server, hang=4)
        wait_for(lambda: server.ask("GET", "/metrics")[1].count("completion") >= 4 or notes.done())
        (tmp_path / "let-go").touch()
        assert (answer.result()[0], notes.result()) == (200, [])


@pytest.mark.parametrize(("path", "flags"), [("/stream", {}), ("/hold", {"max-num-seqs": 1})])
def test_a_stream_that_delivers_and_a_full_batch_are_no_hang(tmp_path, pool, path, flags):
    (tmp_path / "hang").touch()  # a further request waits in the queue
    with serving(tmp_path) as server:
        server.described.args = flags
        answer, notes = held(server, pool, path), pool.submit(drain, server, hang=2)
        time.sleep(3)
        (tmp_path / "let-go").touch()
        assert (answer.result()[0], notes.result()) == (200, [])


@pytest.mark.parametrize("witnessed", [True, False])
def test_what_a_timeout_or_a_hang_cuts_is_counted(tmp_path, pool, witnessed):
    with serving(tmp_path, witnessed) as server:
        held(server, pool)
        assert drain(server, timeout=0.3) == [
            "The old server's stop cut 1 request, because vllm_drain_timeout is 0.3 s"
        ]
        (tmp_path / "hang").touch()
        (note,) = drain(server, hang=1)
        assert "because it hung: no token and no answer" in note


def test_a_server_without_the_guard_or_gauges_is_drained_by_its_connections(tmp_path, pool):
    with serving(tmp_path, witnessed=False) as server:
        answer, notes = held(server, pool), pool.submit(drain, server)
        time.sleep(1)
        assert not notes.done()
        (tmp_path / "let-go").touch()
        assert (answer.result()[0], notes.result()) == (200, [])
