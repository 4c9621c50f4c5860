"""The default limits in 16 bits: real vLLM serves SmolLM2 on this GPU, and the probes judge each alteration of it.

With `-s` it prints the sizes that docs/figures.md gives. Its 16 servers take about 40 GiB of the GPU together.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._engine.client import Client

from tests.support import altered, probed
from tests.support.fleet import free_port, wait_for
from tests.support.gpu_node import PACKS
from tests.support.trees import patched_site
from tests.support.vllm_process import ENV
from tools.layout import MODEL

pytestmark = pytest.mark.slow

DTYPES, CONTEXT, RUNS = ("float16", "bfloat16"), 8192, 5
ARGS = {
    "model": MODEL,
    "host": "127.0.0.1",
    "max_model_len": CONTEXT,
    "num_gpu_blocks_override": 1024,
    "swap_space": 0,
    "enforce_eager": True,
    "disable_frontend_multiprocessing": True,
    "guided_decoding_backend": "lm-format-enforcer",
}
FLAGS = {
    **altered.HARMLESS_FLAGS,
    "graphs": {"enforce_eager": False, "max_num_seqs": 8},
    "chunks_and_caching": {"enable_chunked_prefill": True, "enable_prefix_caching": True},
}
# The other harmless alterations round to 16 bits, which changes nothing here.
HARMLESS = ("unaltered", "reference_ops", "double_norm", *FLAGS)
SCALES = [f"attention_scale={scale}" for scale in (0.98, 0.97, 0.96, 0.95, 0.94, 0.92)]
# Each with a probe that must name it. bfloat16's own noise hides one alteration, and another from the short context.
WRONG = {
    "float16": {**altered.WRONG, "attention_scale=0.96": "long prompt"},
    "bfloat16": {**altered.WRONG, "attention_scale=0.94": "long prompt", "decode_position": "fixed prompts"},
}
del WRONG["bfloat16"]["norm_epsilon"]
PLAIN_SERVERS = 4


class Server:
    def __init__(self, site, folder, dtype, flags):
        self.dtype, self.switch, self.log, port = dtype, folder / "alteration", folder / "log", free_port()
        self.switch.write_text("")
        argv = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
        for name, value in {**ARGS, "dtype": dtype, "port": port, **flags}.items():
            argv += [] if value is False else [f"--{name}" if value is True else f"--{name}={value}"]
        env = {**os.environ, **ENV, "PYTHONPATH": str(site), "ALTERATION": str(self.switch)}
        self.launch = functools.partial(subprocess.Popen, argv, cwd=folder, env=env, stderr=subprocess.STDOUT)
        self.start()
        self.client = Client(SimpleNamespace(host="127.0.0.1", port=port, args={}))
        self.client.model = str(MODEL)

    def start(self):
        with self.log.open("w") as log:
            self.process = self.launch(stdout=log)

    def is_ready(self):
        # vLLM gives up if its neighbours free more of the GPU than it takes while it starts.
        if self.process.poll() is not None and "Error in memory profiling" in self.log.read_text():
            self.start()
        assert self.process.poll() is None, self.log.read_text()[-3000:]
        return self.client.is_healthy(1)

    def probe(self, name, old=None):
        self.switch.write_text(name)
        probes = probed.probe(self.client, MODEL, {"dtype": self.dtype}, old, has_gpu=True, features=())
        found = probes.found
        failed = re.findall(r"The probe '(.*?)' failed", "\n".join(found.problems))
        print(f"{self.dtype} {name}: limit {found.limit:g}, {found.sizes}, failed {failed}, {found.notes}\n", end="")
        return SimpleNamespace(name=name, dtype=self.dtype, own=probes.own, found=found, failed=failed)

    def close(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every release is compared with one unaltered server of its dtype. The servers work side by side."""
    site = patched_site(*PACKS, altered.pack(tmp_path_factory.mktemp("pack")))
    switched = [*altered.WRONG, *SCALES, "lost_middle=1", *[name for name in HARMLESS if name not in FLAGS] * RUNS]
    shares = [({}, switched[at::PLAIN_SERVERS]) for at in range(PLAIN_SERVERS)]
    shares += [(flags, [name] * RUNS) for name, flags in FLAGS.items()]
    with ThreadPoolExecutor(len(DTYPES) * len(shares)) as pool, contextlib.ExitStack() as stack:
        work = {}
        for dtype in DTYPES:
            for flags, names in shares:
                server = Server(site, tmp_path_factory.mktemp("server"), dtype, flags)
                work[stack.enter_context(contextlib.closing(server))] = names
        wait_for(lambda: sum(server.is_ready() for server in work) == len(work), 300)
        old = {run.dtype: run.own for run in pool.map(lambda one: one.probe("first"), list(work)[:: len(shares)])}
        done = pool.map(lambda server: [server.probe(name, old[server.dtype]) for name in work[server]], work)
        return [run for share in done for run in share]


def named(runs, dtype, name):
    return [run for run in runs if (run.dtype, run.name) == (dtype, name)]


@pytest.mark.parametrize(("dtype", "name"), [(dtype, name) for dtype in DTYPES for name in WRONG[dtype]])
def test_a_wrong_release_fails(runs, dtype, name):
    (run,) = named(runs, dtype, name)
    assert any(WRONG[dtype][name] in probe for probe in run.failed), run.found


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_harmless_release_agrees(runs, dtype, name):
    verdicts = [(run.found.problems, run.found.matches) for run in named(runs, dtype, name)]
    assert verdicts == [([], ["the last good release"])] * RUNS
