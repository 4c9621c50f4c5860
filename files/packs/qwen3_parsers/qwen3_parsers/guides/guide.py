"""The logits processor that holds a request's answer to its form, after any thinking."""

from __future__ import annotations

import dataclasses
import functools
import math
import uuid
from typing import Any, Collection, NamedTuple, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..reasoning import END_THINK, THINK
from .automaton import Automaton
from .forms import Form
from .grammar import either, literal, sequence, text
from .languages import avoiding
from .vocabulary import Vocabulary, vocabulary_of

_KEPT_MASKS = 256


class Thinking(NamedTuple):
    opened: bool  # the prompt ends inside the tag; otherwise the model may open it
    most_tokens: int | None  # after which the tag is closed for the model


@dataclasses.dataclass(unsafe_hash=True)
class Guide:
    """Made by the HTTP server, and started by the engine, which may be another process.

    vLLM's CPU engine pickles it again for each step. So it travels as plain data, and its copies share their progress.
    """

    form: Form = dataclasses.field(compare=False)
    thinking: Thinking | None = None
    key: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    def __post_init__(self) -> None:
        self.form.grammar()  # the client learns here if there is none

    def start(self, vocabulary: Vocabulary, ends: Collection[int]) -> None:
        """`ends` are the tokens that end an answer."""
        self.vocabulary, self.ends = vocabulary, ends
        self._progress: _Progress | None = _Progress(self)

    def __call__(self, output: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        forbidden = (self._progress or _shared_progress(self)).forbidden(tuple(output), len(logits))
        return logits.masked_fill_(torch.from_numpy(forbidden).to(logits.device), -math.inf)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_progress": None}


class _Progress:
    """All of it follows from the output so far, and is kept only to save time."""

    def __init__(self, guide: Guide) -> None:
        self._vocabulary, self._ends, self._thinking = guide.vocabulary, guide.ends, guide.thinking
        self._automaton = Automaton()
        whole = answer = guide.form.grammar()
        if self._thinking is not None:
            whole = sequence(text(avoiding(END_THINK)), literal(END_THINK), literal("", "\n", "\n\n"), answer)
            if not self._thinking.opened:
                whole = either(answer, sequence(literal(THINK), whole))
        self._first = self._automaton.start(whole)
        self._closing = self._automaton.start(sequence(literal(f"\n{END_THINK}\n\n"), answer))
        self._states: dict[tuple[int, ...], int] = {}  # after the latest outputs of all choices
        self._masks: dict[int, NDArray[np.uint8]] = {}

    def forbidden(self, output: tuple[int, ...], size: int) -> NDArray[np.bool_]:
        return np.unpackbits(self._mask(self._state(output), size), count=size).view(np.bool_)

    def _state(self, output: tuple[int, ...]) -> int:
        known = self._states.get(output[:-1]) if output else None
        state, done = (self._first, 0) if known is None else (known, len(output) - 1)
        for count in range(done + 1, len(output) + 1):
            state = self._automaton.after(state, self._vocabulary.spell(output[count - 1]))
            if self._thinking and count == self._thinking.most_tokens and self._still_thinks(output[:count]):
                state = self._closing
        self._states = {kept: after for kept, after in self._states.items() if len(kept) >= len(output) - 1}
        self._states[output] = state
        return state

    def _still_thinks(self, output: tuple[int, ...]) -> bool:
        said = b"".join(map(self._vocabulary.spell, output))
        began = bool(self._thinking and self._thinking.opened) or said.lstrip().startswith(THINK.encode())
        return began and END_THINK.encode() not in said

    def _mask(self, state: int, size: int) -> NDArray[np.uint8]:
        mask = self._masks.pop(state, None)
        if mask is None:
            allowed = self._automaton.tokens(state, self._vocabulary)
            allowed = allowed[allowed < size]
            forbidden = np.ones(size, np.bool_)
            forbidden[allowed] = False
            # A vocabulary may lack the one byte that must come next, and a row with no choice ends the engine.
            forbidden[[end for end in self._ends if 0 <= end < size]] = len(allowed) and not self._automaton.accepts(
                state
            )
            mask = np.packbits(forbidden)
        self._masks[state] = mask
        if len(self._masks) > _KEPT_MASKS:
            del self._masks[next(iter(self._masks))]
        return mask


_shared_progress = functools.lru_cache(maxsize=64)(_Progress)


def bind_engine(engine: Any) -> None:
    """Starts a request's guide as the engine takes the request, where an error still fails that request alone."""
    build = engine._build_logits_processors
    vocabulary = functools.lru_cache(maxsize=4)(vocabulary_of)

    @functools.wraps(build)
    def build_and_start(self: Any, sampling_params: Any, lora_request: Any) -> Any:
        for guide in sampling_params.logits_processors or ():
            if isinstance(guide, Guide):
                if self.scheduler_config.is_multi_step:
                    raise ValueError(
                        "This server cannot hold an answer to a form, since it runs with --num-scheduler-steps. "
                        "Start it without that flag."
                    )
                tokenizer = self.get_tokenizer(lora_request)
                configured = self.generation_config_fields.get("eos_token_id")
                ends = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
                special = [token for token in sampling_params.stop_token_ids if not vocabulary(tokenizer).spell(token)]
                guide.start(vocabulary(tokenizer), (ends - {None}) | set(special))
        return build(self, sampling_params, lora_request)

    engine._build_logits_processors = build_and_start
