"""Runs deploy.yml against this machine and its GPU, with a small seeded model that `transformers` can check.

The service runs under the interpreter of the tests, which needs a GPU build of torch and vLLM 0.6.3's dependencies.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import torch

from tests.support.local_node import GPU_ENV, LocalNode

ROOT = Path(__file__).resolve().parents[2]
PRISTINE_SITE = ROOT / ".local" / "vendor" / "site"
PACKS = ("honor_host", "engine_fixes", "hot_path", "paged_attention_v2")
VOCABULARY, CONTEXT = 512, 16384


def write_tokenizer(folder):
    import tokenizers
    import transformers

    bpe = tokenizers.ByteLevelBPETokenizer()
    corpus = [(ROOT / "LICENSE").read_text(), " one cache" * 1000]  # the packs' checks repeat these as one token each
    bpe.train_from_iterator(corpus, vocab_size=VOCABULARY, special_tokens=["<end>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}\n{% endfor %}",
    ).save_pretrained(folder)


def write_seeded_model(folder):
    """A Llama with the attention heads of one Qwen3.6 rank, and weights large enough for the context to matter."""
    import transformers

    write_tokenizer(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=1536,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        max_position_embeddings=4 * CONTEXT,
        initializer_range=0.05,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder)
    return folder


def seeded_prompt(length, seed=0):
    return torch.randint(1, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def reference_logprobs(model, prompt, generated):
    """Returns the log-probabilities, [len(generated), VOCABULARY], that `transformers` gives in float32."""
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    llama = transformers.LlamaForCausalLM.from_pretrained(model, torch_dtype=torch.float32).to(device)
    with torch.no_grad():
        tokens = torch.tensor([[*prompt, *generated[:-1]]], device=device)
        return llama(tokens, logits_to_keep=len(generated)).logits[0].log_softmax(-1).cpu()


def distance(model, prompt, choice):
    """The largest difference between a log-probability of this choice and that of `transformers`."""
    expected = reference_logprobs(model, prompt, choice["ids"])
    return max(
        abs(p - float(expected[step, token])) for step, top in enumerate(choice["top"]) for token, p in top.items()
    )


class Server:
    def __init__(self, url, output):
        self.url, self.output = url, output  # the base URL, without /v1, and what the playbook printed

    def post(self, path, **body):
        data = json.dumps({"model": "seeded", **body}).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as answer:
            return json.load(answer)

    def complete(self, prompt, tokens=16, **body):
        """Completes greedily. Each choice also has `ids`, and `top`: each step's {token id: log-probability}."""
        defaults = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 5}
        answer = self.post("/v1/completions", prompt=prompt, **{**defaults, **body})
        for choice in answer["choices"]:
            logprobs = choice["logprobs"]
            choice["ids"] = [_token_id(token) for token in logprobs["tokens"]]
            choice["top"] = [{_token_id(token): p for token, p in step.items()} for step in logprobs["top_logprobs"]]
        return answer


def _token_id(token):
    return int(token.split("token_id:")[1])


class Node(LocalNode):
    def __init__(self, folder, model):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            super().__init__(folder, listener.getsockname()[1])
        self.model = model
        search = os.pathsep.join([str(ROOT / ".local" / "venv" / "bin"), os.environ["PATH"]])
        self.playbook = shutil.which("ansible-playbook", path=search)
        assert self.playbook and PRISTINE_SITE.is_dir(), "Ansible or the pristine vLLM is missing. Run `make install`."
        shutil.copytree(PRISTINE_SITE, folder / "site")

    def deploy(self, args=None, env=None, packs=PACKS, **variables):
        """`args` and `env` add to the server's flags and environment. Returns the verified server."""
        host = {
            **self.place,
            "vllm_python": sys.executable,
            "vllm_packs": list(packs),
            "vllm_model": str(self.model),
            "vllm_checks": ["models", "streaming", "two_choices"],  # the others need a trained model
            "vllm_env": {"PYTHONPATH": str(self.folder / "site"), **GPU_ENV, **(env or {})},
            "vllm_args": {
                "served_model_name": "seeded",
                "dtype": "float16",
                "max_model_len": CONTEXT,
                "max_num_seqs": 8,
                "num_gpu_blocks_override": 4096,
                "gpu_memory_utilization": 0.2,
                "swap_space": 1,
                "enforce_eager": True,
                "return_tokens_as_token_ids": True,
                "disable_frontend_multiprocessing": True,
                "guided_decoding_backend": "lm-format-enforcer",
                **{name.replace("-", "_"): value for name, value in (args or {}).items()},
            },
            **variables,
        }
        inventory = self.folder / "inventory.json"
        inventory.write_text(json.dumps({"gpu-nodes": {"hosts": {"gpu": host}}}))
        command = [self.playbook, "-i", inventory, "deploy.yml", "-l", "gpu-nodes"]
        run = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        print(run.stdout, run.stderr)
        assert run.returncode == 0, "deploy.yml failed; its output is in the captured stdout"
        return Server(f"http://127.0.0.1:{self.port}", run.stdout)

    def records(self, name):
        """What the running server's processes published under this name."""
        return [json.loads(path.read_text()) for path in self.state.rglob(f"*.{name}.json")]
