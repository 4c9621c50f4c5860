"""Makes the result of a beam search say what any other answer says: its own tokens, and why it has ended."""

from __future__ import annotations

from typing import Any, AsyncIterator


async def beam_search(engine: Any, prompt: Any, request_id: str, params: Any) -> AsyncIterator[Any]:
    tokenizer = await engine.get_tokenizer(None)
    async for result in engine.beam_search(prompt, request_id, params):
        for beam in result.outputs:
            beam.token_ids = beam.token_ids[len(result.prompt_token_ids) :]
            has_ended = not params.ignore_eos and beam.token_ids[-1:] == [tokenizer.eos_token_id]
            beam.finish_reason = "stop" if has_ended else "length"
            if has_ended:
                beam.text = tokenizer.decode(beam.token_ids[:-1])
        yield result
