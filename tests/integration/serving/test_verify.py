"""Each way in which a server can be wrong while /health is 200."""

import os
import shutil
import signal
import socket

import pytest

from tests.support.fleet import is_alive, wait_for
from tests.support.pack_files import refusal

pytestmark = pytest.mark.slow


def failure(node, faults, **variables):
    good = node.service().get("last_good")
    message = refusal(node.deploy, node.pack(faults), **variables)
    assert (node.last["result"], node.listens()) == (("rolled back", True) if good else ("stopped", False))
    return message


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("nonsense", ["Check known_answer failed", "Check no_garbage failed", "!!!!"]),
        ("no_done", ["Check streaming failed: streamed.done is false"]),
        ("fallback", ["forbidden text 'Error in calling custom op'"]),
        ("die_on_request", ["Check known_answer: POST /v1/completions failed", "no longer answers", "already dead"]),
        ("crash", ["its process has ended", "the weights do not fit"]),
    ],
)
def test_a_faulty_release_fails_with_the_check_and_the_log(node, fault, expected):
    message = failure(node, fault)
    assert [text for text in [*expected, "INFO loading the model"] if text not in message] == []


def test_hanging_completions_fail_at_the_first_deadline(node):
    message = failure(node, "hang", vllm_request_timeout=0.5)
    assert message.count("got no complete answer within 0.5 s") == 1


def test_a_request_that_kills_the_engine_is_caught_where_its_check_is_chosen(node):
    node.deploy(node.pack("die_on_n"))
    message = refusal(node.verify, vllm_checks=["two_choices"])
    assert "Check two_choices" in message
    assert "no longer answers" in message


def test_a_slow_and_silent_server_is_waited_for_until_the_timeout(node):
    assert "raise vllm_ready_timeout" in failure(node, "slow_start=60", vllm_ready_timeout=1)
    node.deploy(node.pack("slow_start=2"))
    assert node.verify() == ["models", "known_answer", "no_garbage", "streaming"]


def test_a_slower_release_is_caught_against_the_last_good_one_or_a_floor(node):
    good, floor = node.deploy(node.pack()), {"vllm_checks": [], "vllm_min_tokens_per_second": 40}
    assert "vllm_max_slowdown allows 50% less" in failure(
        node, "slow=0.03", vllm_checks=["models"], vllm_max_slowdown=50
    )
    assert "vllm_min_tokens_per_second is 40" in failure(node, "slow=0.03", **floor)
    assert list(node.service()["speeds"]) == [good["release"]]


def test_a_worker_that_imports_another_install_fails(node):
    other = shutil.copytree(node.site, node.folder / "other")
    node.env["FAKE_FOREIGN_SITE"] = str(other)
    assert f"from {other / 'vllm'}, and should run" in failure(node, "foreign_worker")


def test_a_key_that_is_not_enforced_fails(node):
    node.key = "s3cret-one"
    assert "Check api_key failed" in failure(node, "no_auth")


def test_a_wrong_key_is_an_authentication_error_and_no_proxy_is_asked(node, monkeypatch):
    node.key = "s3cret-one"
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        node.deploy(node.pack())
        assert "api_key" in node.verify(vllm_api_key=None)  # with the key that the node holds
        assert "Authentication failed" in refusal(node.verify, vllm_api_key="another")
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_key_that_the_server_logs_is_blanked(node):
    node.key = "s3cret-one"
    message = failure(node, "log_key nonsense")
    assert "with the key ********" in message
    assert node.key not in message


def test_blanking_spares_the_checks_and_comes_before_a_line_is_cut(node):
    node.key = "token"
    node.deploy(node.pack())
    node.key = "s3cret" * 100
    assert "s3cret" not in failure(node, "log_key nonsense")


def test_another_process_than_the_one_started_does_not_pass(node):
    def replace():
        pid = node.debug()["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not is_alive(pid))
        assert "running, pid" in node.launcher("start").stdout
        wait_for(node.listens)

    node.once("after", "switch", replace)
    assert "since it was verified" in failure(node, "")


def test_a_packs_checks_and_forbidden_lines_count(node):
    ordered = {"requests": {"z": {"path": "/health"}, "a": {"path": "/none"}}, "expect": ["a.status == `404`"]}
    checks = [
        {"name": "ordered", **ordered},
        {"name": "workers", "inspect": "processes", "expect": ["length(processes) == `2`"]},
        {"name": "elsewhere", "when": "platform == 'corex'", "request": {"path": "/none"}, "expect": ["`false`"]},
    ]
    node.deploy(node.pack(checks=checks), vllm_checks=[])
    assert node.verify(vllm_checks=[]) == ["ordered", "workers"]
    assert "forbidden text 'loading the'" in refusal(node.deploy, node.pack(forbid_log=["loading the"]))
