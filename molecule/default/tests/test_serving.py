"""The fleet as the first deploy left it."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import pytest

from tests.support.lab import STATE, Node
from tools.lab import access
from tools.layout import MODEL, VENDOR_PYTHON

ROOT = "/usr/local/corex/lib/python3/dist-packages/vllm"
SERVERS = ("node1", "node2")  # the current vLLM, and 0.6.3


@pytest.fixture(params=SERVERS)
def node(request):
    return Node(request.param)


def test_the_server_runs_under_systemd_as_a_system_account(node):
    service = node.host.service("vllm")
    assert service.is_running
    assert service.is_enabled
    assert node.host.process.get(pid=node.pid()).user == "vllm"
    assert node.host.user("vllm").uid < 1000
    assert node.host.socket("tcp://0.0.0.0:8000").is_listening


def test_the_openai_client_gets_an_answer(node):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    stream = node.client().chat.completions.create(
        model="smollm2", messages=messages, temperature=0, max_tokens=10, stream=True
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def test_a_wrong_key_is_refused_and_the_right_one_is_hidden(node):
    with pytest.raises(openai.AuthenticationError):
        node.client(key="wrong").models.list()
    key = access.API_KEY.read_text()
    assert key not in node.host.check_output("ps -eww -o args; systemctl show vllm; journalctl --unit vllm")
    search = "grep -rlsF -e %s %s /etc/systemd/system"
    assert node.host.run(search, key, STATE).stdout
    assert not node.host.run(f"runuser -u nobody -- {search}", key, STATE).stdout


def test_the_server_has_loaded_the_kernel_from_the_real_root():
    node = Node("node2")
    maps = node.host.file(f"/proc/{node.pid()}/maps").content_string
    assert "/usr/local/corex-3.2.3/lib64/python3/dist-packages/vllm/hot_path/libhot_path.so" in maps


def test_a_second_install_gets_the_same_files():
    node = Node("node2")
    second = node.host.check_output("echo /usr/local/lib/python3.*/site-packages/vllm")
    ours, theirs = node.checksums(ROOT), node.checksums(second)
    assert "hot_path/libhot_path.so" in theirs
    assert {path for path in {*ours, *theirs} if ours.get(path) != theirs.get(path) and path[0] != "."} == set()


def test_greedy_output_equals_that_of_transformers():
    count = 16
    prompts = [
        "The three primary colours are",
        "def fibonacci(n):\n",
        "In 1969, the first people to walk on the Moon",
        "".join(f"Room {number} is on floor {number // 4}. " for number in range(54)),  # over 512 tokens
    ]
    reference = [VENDOR_PYTHON, Path(__file__).parents[1] / "greedy_reference.py", MODEL, str(count), *prompts]
    expected = json.loads(subprocess.run(reference, stdout=subprocess.PIPE, check=True).stdout)
    assert all(expected)
    for name in SERVERS:
        complete = partial(Node(name).client().completions.create, model="smollm2", temperature=0, max_tokens=count)
        with ThreadPoolExecutor(len(prompts)) as pool:  # together, so that the server batches them
            asked = [pool.submit(complete, prompt=prompt) for prompt in prompts]
        assert [each.result().choices[0].text for each in asked] == expected, name
        assert asked[-1].result().usage.prompt_tokens > 512


def test_the_key_also_guards_what_vllm_leaves_open(node):
    request = {"prompt": "Hi", "model": "smollm2"}
    assert [node.status(path, request) for path in ("/v1/completions", "/invocations", "/tokenize")] == [401] * 3
    assert [node.status(path) for path in ("/health", "/metrics", "/health_generate")] == [200, 200, 401]
