"""Puts a server under a bounded load, and measures it."""

from __future__ import annotations

import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Iterable, List, Mapping, Optional

from .._base import digests
from .._base.errors import FleetError
from .._engine import tasks
from .._engine.client import Answer, Client, NoAnswer
from .._engine.tasks import Task
from .._records.calls import Line
from . import outcomes, texts
from .asking import Asker, Declined
from .outcomes import Outcome, Pair
from .speed import STREAM, Timing, timing

MOST_AT_ONCE, USUAL_AT_ONCE = 256, 4
SHOWN = 5
_BAD_REQUESTS = (400, 404, 413, 422)
# Of a request to a server in service. The last two can kill it.
_LEFT_OUT = (
    "n",
    "best_of",
    "min_tokens",
    "max_completion_tokens",
    "stream",
    "stream_options",
    "echo",
    "prompt_logprobs",
)


@dataclass(frozen=True)
class Load:
    """None follows the server."""

    prompt_tokens: Optional[int] = None
    concurrency: Optional[int] = None
    requests: Optional[int] = None
    max_tokens: int = 64
    timeout: float = 1800
    file: Optional[str] = None  # on the controller
    lines: List[Line] = field(default_factory=list)


class Trial:
    def __init__(
        self, client: Client, load: Load, flags: Mapping[str, Any], card: Mapping[str, Any], old: Mapping[str, Outcome]
    ) -> None:
        """`old` has the last good release's outcomes."""
        self.client, self.load, self.card, self.old = client, load, card, old
        configured = str(flags.get("max-num-seqs"))
        usual = min(int(configured), MOST_AT_ONCE) if configured.isdecimal() else USUAL_AT_ONCE
        self.at_once = load.concurrency or usual
        self.count = load.requests or len(load.lines) or 2 * self.at_once
        self.deadline = time.monotonic() + load.timeout
        self.has_failed = threading.Event()
        self.problems: list[str] = []
        self.prompt_tokens = 0
        self.outcomes: dict[str, Outcome] = {}  # of the file's requests

    def run(self, gpu_memory: Callable[[], int | None]) -> dict[str, float]:
        """Leaves what went wrong in `problems`. After the first failure, no further request is sent."""
        task = tasks.detect(self.client, self._left())
        make = self._from_file if self.load.lines else self._made_up(task)
        began, peaks = time.monotonic(), []
        with ThreadPoolExecutor(self.at_once) as pool:
            sent = [pool.submit(self._send, make, number) for number in range(self.count)]
            while True:
                peaks.append(gpu_memory())
                if not wait(sent, timeout=1).not_done:
                    break
        done = [each for each in (future.result() for future in sent) if each]
        if self.problems or not done:
            self.problems = [*self.problems[:SHOWN], f"{len(done)} of {self.count} requests were answered."]
            return {}
        self.client.send(tasks.SMALLEST[task], 120)  # an engine that died of the last answer shows it only now
        seconds = max(ended for __, ended in done) - began
        figures = {
            "requests": self.count,
            "concurrency": self.at_once,
            "prompt_tokens": self.prompt_tokens or None,
            "seconds": seconds,
            "requests_per_second": self.count / seconds,
            "tokens_per_second": sum(each.tokens for each, __ in done) / seconds or None,
            "first_token_seconds": _of(statistics.median, (each.first_token for each, __ in done)),
            "slowest_first_token_seconds": _of(max, (each.first_token for each, __ in done)),
            "seconds_per_token": _of(statistics.median, (each.per_token for each, __ in done)),
            "peak_gpu_memory_mib": _of(max, peaks),
        }
        return {name: round(value, 5) for name, value in figures.items() if value is not None}

    def pairs(self) -> list[Pair]:
        old = {key: each for key, each in self.old.items() if not each.refusal}
        lines = {_key(line): line for line in self.load.lines if _key(line) in old and _key(line) in self.outcomes}
        return [
            Pair(
                line.number, line.body.get("temperature") == 0, old[key], self.outcomes[key], partial(self._again, line)
            )
            for key, line in lines.items()
        ]

    def _again(self, line: Line) -> Outcome:
        drawn = {"temperature": 0.6} if line.body.get("temperature") == 0 else {}
        return outcomes.of(
            line.body, self.client.send(_request(line, self.client.model, seed=None, **drawn), self._left())
        )

    def obstacles(self) -> list[str]:
        """Gentle enough for a server in service. Of a file, it gets the shortest request for each route and model."""
        try:
            if not self.load.lines:
                self._made_up(tasks.detect(self.client, self._left()))
        except FleetError as error:
            return [f"{error}."]
        by_length = sorted(self.load.lines, key=lambda line: -len(str(line.body)))
        shortest = {(line.path, str(line.body.get("model"))): line for line in by_length}
        found = []
        for line in shortest.values():
            body = dict(line.body)
            if line.path.endswith("/completions"):
                body = {name: value for name, value in body.items() if name not in _LEFT_OUT}
                body["max_tokens"] = 1
            fault = _fault(tasks.send_singly(self.client, {"path": line.path, "body": body}, self._left()))
            found += [f"The server refuses line {line.number} of {self.load.file}: {fault}."] * bool(fault)
        return found

    def _left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.001)

    def _from_file(self, number: int) -> tuple[str, dict[str, Any]]:
        line = self.load.lines[number % len(self.load.lines)]
        return f"Line {line.number} of {self.load.file}", _request(line, self.client.model)

    def _made_up(self, task: Task) -> Callable[[int], tuple[str, dict[str, Any]]]:
        if task is Task.TRANSCRIBE:
            raise FleetError("No load can be made for a server that only transcribes. Take out vllm_load")
        generated = self.load.max_tokens if task is Task.GENERATE else 0
        limit = self.card.get("max_model_len")
        if not (self.load.prompt_tokens or limit):
            raise FleetError("The server does not tell its max_model_len. Set prompt_tokens in vllm_load")
        wanted = self.load.prompt_tokens or int(limit or 0) - generated
        if limit and texts.FILLED * wanted + generated > limit:
            raise FleetError(
                f"Prompts of {wanted} tokens, with {generated} more to generate, do not fit the server's max_model_len "
                f"of {limit}. Lower prompt_tokens or max_tokens in vllm_load"
            )
        lines = texts.ledger_lines(lambda text: self._count(task, text), wanted)
        if lines is None:
            raise FleetError(
                f"Prompts of {wanted} tokens cannot be made for this server. "
                "Raise prompt_tokens in vllm_load, or give it a file"
            )
        more = {"max_tokens": generated, "ignore_eos": True, **STREAM} if generated else {}

        def make(number: int) -> tuple[str, dict[str, Any]]:
            # Each begins differently, or all but the first would come from the prefix cache.
            return f"Request {number + 1}", tasks.about(task, texts.ledger(lines, str(number)), **more)

        return make

    def _count(self, task: Task, text: str) -> int:
        return _prompt_tokens(self.client.send(tasks.about(task, text), self._left()))

    def _send(self, make: Callable[[int], tuple[str, dict[str, Any]]], number: int) -> tuple[Timing, float] | None:
        if self.has_failed.is_set():
            return None
        name, request = make(number)
        try:
            answer = self.client.send(request, self._left())
            if self._is_refused_as_before(number, answer["status"]):
                return None
            fault = _fault(answer)
        except NoAnswer as error:
            fault = str(error)
            if time.monotonic() >= self.deadline:
                fault = f"the load took over {self.load.timeout:g} s. Raise its timeout, or send fewer requests"
        if fault:
            self.has_failed.set()
            self.problems.append(f"{name} failed: {fault}.")
            return None
        self.prompt_tokens = max(self.prompt_tokens, _prompt_tokens(answer))
        for line in self.load.lines[number : number + 1]:
            self.outcomes[_key(line)] = outcomes.of(line.body, answer)
        return timing(answer), time.monotonic()

    def _is_refused_as_before(self, number: int, status: int) -> bool:
        """Recorded traffic has requests that no release takes."""
        key = _key(self.load.lines[number % len(self.load.lines)]) if self.load.lines else ""
        if self.old.get(key) != Outcome(refusal=status):
            return False
        self.outcomes[key] = self.old[key]
        return True


def _key(line: Line) -> str:
    return digests.of_value([line.path, line.body])[:16]


def _request(line: Line, model: str | None, **more: Any) -> dict[str, Any]:
    streams = line.path.endswith("/completions") and not {"stream", "best_of"} & set(line.body)
    body = {"model": model, **(STREAM if streams else {}), **line.body, **more}
    return {"path": line.path, "raw": json.dumps(body)}


def unknown(lines: Iterable[Line], known: Mapping[str, Outcome]) -> list[Line]:
    """Those of the file's requests that a server in service can be asked as they are."""
    return [
        line
        for line in lines
        if _key(line) not in known
        and not tasks.is_batch({"body": line.body})
        and not line.body.get("echo")
        and line.body.get("prompt_logprobs") is None
        and all(line.body.get(name) in (None, 1) for name in ("n", "best_of"))
    ]


def ask_gently(asker: Asker, lines: Iterable[Line], known: dict[str, Outcome]) -> None:
    """Fills `known` as the answers come."""
    for line in lines:
        try:
            answer = asker.send(_request(line, asker.client.model))
        except Declined as error:
            if error.details["status"] in _BAD_REQUESTS:
                known[_key(line)] = Outcome(refusal=error.details["status"])
        else:
            if not _fault(answer):
                known[_key(line)] = outcomes.of(line.body, answer)


def _prompt_tokens(answer: Answer) -> int:
    usages = [part.get("usage") or {} for part in (answer["body"], *answer["events"][-1:]) if isinstance(part, dict)]
    return max((usage.get("prompt_tokens") or usage.get("total_tokens") or 0 for usage in usages), default=0)


def _fault(answer: Answer) -> str | None:
    if answer["status"] != 200:
        return f"status {answer['status']}, {str(answer['body'])[:2000]}"
    for event in answer["events"]:
        if not isinstance(event, dict) or "error" in event or event.get("object") == "error":
            return f"its stream holds an error, {str(event)[:2000]}"
    return "its stream broke off" if answer["body"] is None and not answer["done"] else None


def _of(summary: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return summary(known) if known else None
