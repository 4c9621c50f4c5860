"""vllm_load, the speed gates and vllm_hang_timeout."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time

import pytest

from tests.support.fleet import wait_for

pytestmark = pytest.mark.slow


def test_flags_that_run_out_of_memory_under_load_revert(single):
    run = single.deploy(2, "memory=5000 slow=0.005", vllm_load=True, vllm_args={"max_num_seqs": 3})
    assert (run.results, single.versions()) == ({"node1": "rolled back"}, ["1"])
    assert "failed under vllm_load: Request" in run.summary("node1")
    assert "forbidden text 'CUDA out of memory'" in run.data["nodes"]["node1"]["failure"]

    run = single.deploy(2, "memory=5000 slow=0.005", vllm_load=True, vllm_args={"max_num_seqs": 2})
    load = run.data["nodes"]["node1"]["load"]
    assert "It answered 4 requests, 2 at a time" in run.summary("node1")
    assert 0.9 * 2048 < load["prompt_tokens"] <= 2048 - 64 and load["seconds_per_token"] > 0.004
    speeds = single.node.service()["speeds"][run.data["nodes"]["node1"]["release"]]
    assert speeds["load_first_token_seconds"] == load["first_token_seconds"]


def test_a_file_of_requests_is_sent_and_bounded_in_time(single, tmp_path):
    file = tmp_path / "requests.jsonl"
    load = {"file": str(file), "timeout": 2}
    file.write_text('{"prompt": "{{ 1 + 1 }}"}\n{"prompt": "a", "n": 2, "stream": false}\n{"prompt"}\n')
    run = single.deploy(2, vllm_load=load)
    assert "requests.jsonl, line 3" in run.summary("node1") and ("node1", "switch") not in single.events

    file.write_text('{"prompt": "{{ 1 + 1 }}"}\n{"prompt": "a", "n": 2, "stream": false}\n')
    assert "Line 2 of" in single.deploy(2, "die_on_n", vllm_load={**load, "concurrency": 1}).summary("node1")
    assert "It answered 2 requests" in single.deploy(2, vllm_load=load).summary("node1")
    file.write_text(json.dumps({"prompt": "a", "seconds_per_token": 1}))
    assert "took over 2 s" in single.deploy(3, vllm_load=load).summary("node1")


def test_an_embedding_server_gets_long_inputs(single):
    run = single.deploy(2, "embeds", vllm_load={"prompt_tokens": 500, "requests": 3})
    assert 450 < run.data["nodes"]["node1"]["load"]["prompt_tokens"] <= 500


def ask(node, **body):
    def send():
        with contextlib.suppress(OSError):
            node.http("/v1/completions", {"prompt": "a", **body})

    asking = threading.Thread(target=send)
    asking.start()
    return asking


def has_restarted(node, pid):
    return node.launcher("status").stdout.split()[-1] not in (str(pid), "stopped") and node.listens()


def test_a_hung_server_is_restarted_and_an_idle_or_busy_one_is_not(single):
    node = single.node
    assert "vllm_hang_timeout 0 -> 3" in single.deploy(1, vllm_hang_timeout=3).summary("node1")
    pid = node.debug()["pid"]
    with socket.create_connection(("127.0.0.1", node.port)):  # a client that keeps its connection
        time.sleep(4)
    ask(node, stream=True, max_tokens=20, seconds_per_token=0.2).join()
    node.http("/debug/busy", {"stuck": 1})  # a long prefill
    asking = ask(node)
    time.sleep(1.2)
    node.http("/debug/busy", {"stuck": 0})
    asking.join()
    assert node.debug()["pid"] == pid

    node.http("/debug/busy", {"stuck": 1})
    ask(node)
    wait_for(lambda: has_restarted(node, pid), 60)
    assert "past vllm_hang_timeout: no token and no answer" in single.play("logs").data["nodes"]["node1"]["log"]

    pid = node.debug()["pid"]
    time.sleep(1)
    os.kill(pid, signal.SIGSTOP)
    ask(node)
    wait_for(lambda: has_restarted(node, pid), 60)
    assert single.deploy(1, vllm_hang_timeout=3).results == {"node1": "unchanged"}


def test_in_an_image_the_launcher_ends_for_the_platform_to_restart_it(node):
    node.deploy(node.pack(), vllm_service_manager="baked", vllm_hang_timeout=1)
    for hangs, status in ((True, {128 + signal.SIGTERM, 128 + signal.SIGKILL}), (False, {128 + signal.SIGTERM})):
        container = subprocess.Popen([node.state / "launcher"], stdout=subprocess.PIPE, text=True)
        wait_for(node.listens)
        worker = node.debug()["worker"]
        if hangs:
            time.sleep(0.5)
            node.http("/debug/busy", {"stuck": 1})
            ask(node)
        else:
            container.terminate()
            os.kill(worker, signal.SIGKILL)
        assert container.wait(60) in status
        assert ("past vllm_hang_timeout" in container.communicate()[0]) == hangs


def test_a_load_that_the_flags_rule_out_stops_no_server(trio):
    run = trio.deploy(2, vllm_load={"prompt_tokens": 4000}, vllm_args={"max_model_len": 2048})
    assert "exceed the max_model_len of 2048" in run.summary("node1") and trio.starts == []
