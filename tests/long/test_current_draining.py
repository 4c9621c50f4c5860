"""A deploy of the current vLLM under a running request, with two keys and without metrics."""

from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

from tests.support.current_vllm import FLAGS
from tests.support.fleet import Fleet, wait_for
from tools import install, runtimes
from tools.layout import MODEL

KEYS = ["s3cret-one", "s3cret-two"]


def status(node, path, body=None, key=None):
    try:
        node.http(path, body, key)
    except HTTPError as error:
        return error.code
    return 200


def test_a_request_outlasts_the_drain_and_new_ones_are_turned_away(tmp_path):
    fleet = Fleet(tmp_path, 1)
    node = fleet.hosts["node1"]
    install.model(runtimes.python(runtimes.CURRENT))
    install.copy_vllm(tmp_path / "real", runtimes.site(runtimes.CURRENT))
    node.python, node.model = str(runtimes.python(runtimes.CURRENT)), MODEL
    node.env = {"PYTHONPATH": str(tmp_path / "real"), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    node.variables = {"vllm_packs": ["cpu_current"], "vllm_roots": "active", "vllm_api_key": KEYS}
    node.variables.update(vllm_args={**FLAGS, "disable_log_stats": True}, vllm_agreement=False)
    request = {"model": "model", "prompt": "Hello", "max_tokens": 250, "ignore_eos": True}
    try:
        run = fleet.run("deploy")
        assert run.results == {"node1": "deployed"} and "WARNING]" not in run.output, run.output
        assert [status(node, "/v1/models", key=key) for key in (*KEYS, "wrong")] == [200, 200, 401]
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(node.http, "/v1/completions", request, KEYS[1], timeout=600)
            restart = pool.submit(fleet.run, "deploy", vllm_force_restart=True)
            wait_for(lambda: status(node, "/health") == 503)
            assert not answer.done() and status(node, "/v1/completions", request, KEYS[0]) == 503
            assert '"completion_tokens":250' in answer.result()
            assert restart.result().results == {"node1": "deployed"} and " cut " not in restart.result().output
    finally:
        fleet.stop()
