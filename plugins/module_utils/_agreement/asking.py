"""Asks a server for the log-probabilities of tokens that it generates.

Never for those of a prompt: that can run any vLLM out of memory, and over a cached prefix it kills 0.6.3.
"""

from __future__ import annotations

import math
import time
from typing import Any, Mapping, Sequence

from .._base.errors import FleetError
from .._engine.client import Client
from . import texts
from .samples import Sample, Top

TOP, GROUP, SHOWN = 20, 8, 120
# Newer vLLMs take what a request leaves out from the model's generation_config.json.
NEUTRAL = {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}


class Declined(FleetError):
    """The server is well, and does not offer this. The message says what it answered."""


class Asker:
    def __init__(self, client: Client, flags: Mapping[str, Any], timeout: float, deadline: float = math.inf) -> None:
        """`timeout` is for one request, and the monotonic `deadline` for all."""
        self.client, self.timeout, self.deadline = client, timeout, deadline
        allowed = str(flags.get("max-logprobs", TOP))
        self.top = min(int(allowed), TOP) if allowed.isdecimal() else TOP
        self.prompt_tokens = 0  # of the latest request

    def begin(self, patience: float = 1) -> None:
        """Any refusal of this first, least request counts as not having the feature."""
        try:
            (sample,) = self.complete(["Hello"], 2, patience)
        except (Declined, Refused) as error:
            raise Declined(f"it gives no log-probabilities ({error})") from error
        if any(len(top) < 2 for top in sample.tops):
            raise Declined("it gives no log-probabilities of other tokens than its own")
        if any(max(top.values()) > 0.01 or sum(map(math.exp, top.values())) > 1.05 for top in sample.tops):
            raise Declined("it gives logits in place of log-probabilities")

    def complete(self, prompts: Sequence[str], tokens: int, patience: float = 1, **sampling: float) -> list[Sample]:
        """A few prompts at a time, which the server runs as one batch."""
        found = []
        for at in range(0, len(prompts), GROUP):
            group = list(prompts[at : at + GROUP])
            body = {**NEUTRAL, "prompt": group if len(group) > 1 else group[0], "logprobs": self.top, **sampling}
            answer = self.post("/v1/completions", {**body, "max_tokens": tokens}, patience)
            try:
                lists = [each["logprobs"] for each in sorted(answer["choices"], key=lambda each: each["index"])]
                pairs = [(lists[index]["tokens"], lists[index]["top_logprobs"]) for index in range(len(group))]
                found += [_sample(prompt, *pair) for prompt, pair in zip(group, pairs)]
            except (TypeError, LookupError, AttributeError, ValueError) as error:
                raise Declined("its answer holds none") from error
        return found

    def chat(self, tokens: int) -> Sample:
        body = {**NEUTRAL, "messages": texts.CHAT, "max_tokens": tokens, "logprobs": True, "top_logprobs": self.top}
        answer = self.post("/v1/chat/completions", body)
        try:
            steps = answer["choices"][0]["logprobs"]["content"]
            tops = [{each["token"]: each["logprob"] for each in step["top_logprobs"]} for step in steps]
            return _sample(texts.CHAT[-1]["content"] + "\n", [step["token"] for step in steps], tops)
        except (TypeError, LookupError, ValueError) as error:
            raise Declined("its chat answers hold no log-probabilities") from error

    def count(self, prompt: str) -> int:
        self.post("/v1/completions", {"prompt": prompt, "max_tokens": 1})
        return self.prompt_tokens

    def has_dated_template(self) -> bool:
        """Some chat templates put today's date into every prompt."""
        try:
            tokens = self.post("/tokenize", {"messages": texts.CHAT}).get("tokens")
            return time.strftime("%Y") in str(self.post("/detokenize", {"tokens": tokens}).get("prompt"))
        except (Declined, Refused):
            return False

    def post(self, path: str, body: Mapping[str, Any], patience: float = 1) -> dict[str, Any]:
        timeout = min(self.timeout * patience, max(self.deadline - time.monotonic(), 0.001))
        answer = self.client.send({"path": path, "body": body}, timeout)
        if answer["status"] != 200 or not isinstance(answer["body"], dict):
            kind = Refused if answer["status"] == 500 else Declined
            raise kind(f"{path} answered {answer['status']}: {str(answer['body'])[:200]}")
        self.prompt_tokens = (answer["body"].get("usage") or {}).get("prompt_tokens") or 0
        return answer["body"]


class Refused(FleetError):
    """The server met an error of its own."""


def _sample(prompt: str, tokens: Sequence[str], tops: Sequence[Top]) -> Sample:
    if not (tops and all(tops) and len(tops) == len(tokens)):
        raise ValueError
    rounded = [{token: round(max(float(value), -99), 5) for token, value in top.items()} for top in tops]
    return Sample(prompt[-SHOWN:], [str(token) for token in tokens], rounded)
