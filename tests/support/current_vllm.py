"""A node in a temporary folder, with the stock wheel of the current vLLM."""

import json
import urllib.error
import urllib.request

from tests.support.played_node import PlayedNode
from tools import install, runtimes

FLAGS = {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
FLAGS.update(kv_cache_memory_bytes=128 << 20, max_model_len=512, served_model_name="model")


class CurrentVllm(PlayedNode):
    def __init__(self, folder, series=runtimes.CURRENT):
        super().__init__(folder, python=runtimes.python(series))
        self.site, self.key = folder / "real", "s3cret-one"
        install.copy_vllm(self.site, runtimes.site(series))
        self.env = {"PYTHONPATH": str(self.site), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    def started(self, model, *packs, **flags):
        """Returns the names of the checks that it passed."""
        self.variables.update(vllm_roots="active", vllm_ready_timeout=1200, vllm_request_timeout=600)
        deployed = self.deploy("cpu_current", *packs, vllm_model=str(model), vllm_args={**FLAGS, **flags})
        return next(line for line in deployed["lines"] if "verified: " in line).partition("verified: ")[2].split(", ")

    def post(self, path, body, auth=True):
        """The status, and the answer."""
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {self.key}"} if auth else {})}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as answer:
                return answer.status, json.load(answer)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)
