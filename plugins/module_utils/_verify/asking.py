"""Asks a server for the log-probabilities of tokens that it generates.

Never for those of a prompt: that can run any vLLM out of memory, and over a cached prefix it kills 0.6.3.
"""

from __future__ import annotations

import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator, Mapping, Sequence, TypeVar

from .._base.errors import FleetError
from .._engine import tasks
from .._engine.client import Answer, Client
from . import texts
from .samples import Sample, Top

TOP, GROUP, SHOWN = 20, 8, 120
AT_ONCE = 16  # requests
_T = TypeVar("_T")
_U = TypeVar("_U")
# Newer vLLMs take what a request leaves out from the model's generation_config.json.
NEUTRAL = {
    "temperature": 0,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "ignore_eos": True,
}
_TOO_LONG = re.compile(r"maximum (context|model) length|max_model_len")
SERIAL = "If it survives only one prefill at a time, set vllm_agreement: serial"


class Declined(FleetError):
    """The server is well, and does not offer this. The message says what it answered."""


class Broken(Declined):
    """The server met an error of its own, which no release is meant to."""


class TooLong(Declined):
    """The request does not fit the server's max_model_len."""


class Busy(FleetError):
    """The server says "not now"."""


class Unsuitable(FleetError):
    """The server has answered, but the probe can make nothing of this model's words."""


class Asker:
    def __init__(
        self,
        client: Client,
        flags: Mapping[str, Any],
        timeout: float,
        deadline: float = math.inf,
        is_serial: bool = False,
    ) -> None:
        """`timeout` is for one request, beyond the time of its tokens. The monotonic `deadline` is for all."""
        self.client, self.timeout, self.deadline, self.is_serial = client, timeout, deadline, is_serial
        self.flags = flags
        seats = str(flags.get("max-num-seqs"))  # a request in the server's queue would use up its timeout there
        self.at_once = max(min(int(seats), AT_ONCE), 1) if seats.isdecimal() else AT_ONCE
        self._seats = threading.Semaphore(self.at_once)
        self.offers: dict[str, bool] = {}  # by probe
        self.refusals: dict[str, Declined] = {}
        allowed = str(flags.get("max-logprobs", TOP))
        self.top = min(int(allowed), TOP) if allowed.isdecimal() else TOP
        self.prompt_tokens = 0  # of the latest request
        self.tokens_per_second = math.inf  # for one request alone, once that is measured

    @contextmanager
    def probing(self, name: str, is_optional: bool = False) -> Iterator[None]:
        """Notes whether the server offers what is asked in here. Only of an optional thing may it say so with a 500."""
        try:
            yield
        except FleetError as error:
            if isinstance(error, Unsuitable) or "probe" in error.details:
                raise
            is_batch = error.details.get("is_batch")
            if is_batch or not isinstance(error, Declined) or (isinstance(error, Broken) and not is_optional):
                way_on = SERIAL if is_batch else "Correct the release, or set vllm_agreement to false"
                how = "got no answer to several prompts at once" if is_batch else "got no answer"
                raise FleetError(f"The probe '{name}' {how}. {way_on}.\n{error}", probe=name) from error
            if isinstance(error, Broken):
                with self.probing(name):  # its engine may have died of this one
                    self.count("Hello")
            self.offers[name], self.refusals[name] = False, error
        else:
            self.offers[name] = True

    def together(self, ask: Callable[[_T], _U], items: Sequence[_T]) -> list[_U]:
        """One after the other, if it is to be serial."""
        if self.is_serial or len(items) < 2:
            return list(map(ask, items))
        with ThreadPoolExecutor(self.at_once) as pool:
            return list(pool.map(ask, items))

    def begin(self, patience: float = 1) -> None:
        """The least request for log-probabilities."""
        (sample,) = self.complete(["Hello"], 2, patience)
        if any(len(top) < 2 for top in sample.tops):
            raise Declined("it gives no log-probabilities of other tokens than its own")
        if any(max(top.values()) > 0.01 or sum(map(math.exp, top.values())) > 1.05 for top in sample.tops):
            raise Declined("it gives logits in place of log-probabilities")

    def complete(self, prompts: Sequence[str], tokens: int, patience: float = 1, **options: object) -> list[Sample]:
        """In groups, each of which the server runs as one batch. One at a time, if it is to be serial."""
        step = 1 if self.is_serial else GROUP
        groups = [list(prompts[at : at + step]) for at in range(0, len(prompts), step)]
        try:
            done = self.together(
                lambda group: self._complete(group, {**options, "max_tokens": tokens}, patience), groups
            )
        except FleetError as error:
            error.details["is_batch"] = len(prompts) > 1 and not self.is_serial
            raise
        return [sample for group in done for sample in group]

    def _complete(self, group: list[str], options: Mapping[str, object], patience: float) -> list[Sample]:
        body = {**NEUTRAL, "prompt": group if len(group) > 1 else group[0], "logprobs": self.top, **options}
        answer = self.post("/v1/completions", body, patience)
        try:
            lists = [each["logprobs"] for each in sorted(answer["choices"], key=lambda each: each["index"])]
            return [_sample(prompt, lists[at]["tokens"], lists[at]["top_logprobs"]) for at, prompt in enumerate(group)]
        except (TypeError, LookupError, AttributeError, ValueError) as error:
            raise Declined("it gives no log-probabilities") from error

    def plain_chat(self) -> None:
        self.post("/v1/chat/completions", {"messages": texts.CHAT, "max_tokens": 2})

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

    def version(self) -> tuple[int, ...] | None:
        """vLLM's, if it says so."""
        with suppress(Declined):
            body = self.send({"path": "/version"})["body"]
            if body == {"version": "dev"}:  # the wheel of 0.6.3 lacks the file with its number
                return (0, 6, 3)
            said = re.search(r"(\d+)\.(\d+)\.(\d+)", str(body))
            return tuple(map(int, said.groups())) if said else None
        return None

    def has_dated_template(self) -> bool:
        with suppress(Declined):  # not every server has these routes
            return texts.has_date(self.rendered(texts.CHAT))
        return False

    def rendered(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The prompt that the template makes of a chat."""
        tokens = self.post("/tokenize", {"messages": messages}).get("tokens")
        return str(self.post("/detokenize", {"tokens": tokens}).get("prompt"))

    def post(self, path: str, body: Mapping[str, Any], patience: float = 1) -> dict[str, Any]:
        answer = self.send({"path": path, "body": body}, patience)["body"]
        if not isinstance(answer, dict):
            raise Declined(f"{path} answered {str(answer)[:200]}")
        self.prompt_tokens = (answer.get("usage") or {}).get("prompt_tokens") or 0
        return answer

    def send(self, request: Mapping[str, Any], patience: float = 1) -> Answer:
        sharers = 2 if self.is_serial else max(self.at_once, 2)  # a batch may be no faster than one request alone
        writing = (request.get("body") or {}).get("max_tokens", 0) * sharers / self.tokens_per_second
        with self._seats:
            timeout = min(self.timeout * patience + writing, max(self.deadline - time.monotonic(), 0.001))
            answer = (
                tasks.send_singly(self.client, request, timeout)
                if self.is_serial
                else self.client.send(request, timeout)
            )
        status = answer["status"]
        if status != 200:
            said = str(answer["body"])
            kind = {429: Busy, 500: Broken, 503: Busy}.get(status, TooLong if _TOO_LONG.search(said) else Declined)
            raise kind(f"{request['path']} answered {status}: {said[:200]}", status=status)
        return answer


def _sample(prompt: str, tokens: Sequence[str], tops: Sequence[Top]) -> Sample:
    if not (tops and all(tops) and len(tops) == len(tokens)):
        raise ValueError
    if any(math.isnan(value) for top in tops for value in top.values()):  # which would exceed no limit
        raise Broken("its log-probabilities are NaN")
    rounded = [{token: round(max(float(value), -99), 5) for token, value in top.items()} for top in tops]
    return Sample(prompt[-SHOWN:], [str(token) for token in tokens], rounded)
