"""Work for each streamed chunk, counted in vLLM's real stream generator.

Two counts: lines of Python run, and bytes allocated. The second shows the copying that happens inside one line.
"""

import asyncio
import sys
import tracemalloc

import pytest

from tests.packs.qwen3_parsers.outputs import TOOLS, call
from tests.packs.qwen3_parsers.scripted import arguments, engine, script

pytestmark = pytest.mark.slow

WORDS = "some words " * 10
# A start, a chunk to repeat, and an end.
SHAPES = {
    "reasoning": ("<think>", WORDS, "</think>A"),
    "newlines in reasoning": ("<think>a", "\n" * 100, "b"),
    "a draft in reasoning": ("<think><tool_call>", WORDS, "</think>"),
    "leading blanks": ("", " " * 100, "a"),
    "content": ("", WORDS, ""),
    "blanks in content": ("a", " " * 100, "b"),
    "beginnings of tags": ("", "</tool_cal" * 10, ""),
    "opening tags": ("", "<tool_call>", ""),
    "one long value": ("<tool_call><function=write><parameter=path>", WORDS, "</function></tool_call>"),
    "tags in a value": ("<tool_call><function=write><parameter=path>", "</tool_call>a</parameter>a", "</function>"),
    "many parameters": ("<tool_call><function=write>", "<parameter=count>1</parameter>", "</function></tool_call>"),
    "blanks in a bare call": ("<function=write>", " " * 100, "</function></tool_call>"),
    "many calls": ("", call(count=1), ""),
}


async def count_work(tool_parser, chunks):
    from starlette.datastructures import State
    from vllm.entrypoints.openai.api_server import init_app_state
    from vllm.entrypoints.openai.protocol import ChatCompletionRequest

    state = State()
    flags = ["--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", tool_parser]
    init_app_state(engine(), await engine().get_model_config(), state, arguments(flags))
    script([chunks], "stop")
    request = ChatCompletionRequest(model="qwen", messages=[{"role": "user", "content": ""}], tools=TOOLS, stream=True)
    stream = await state.openai_serving_chat.create_chat_completion(request)
    await stream.__anext__()  # past the work that is done once
    lines = allocated = before = 0

    def trace(frame, event, argument):
        nonlocal lines, allocated, before
        now, peak = tracemalloc.get_traced_memory()
        lines, allocated, before = lines + 1, allocated + peak - before, now
        tracemalloc.reset_peak()
        return trace

    tracemalloc.start()
    sys.settrace(trace)
    try:
        async for event in stream:
            assert '"error"' not in event
    finally:
        sys.settrace(None)
        tracemalloc.stop()
    return lines, allocated


def growth(tool_parser, shape):
    """The factor by which work per chunk grows when the output is eight times as long."""
    start, repeated, end = SHAPES[shape]
    short, long = (asyncio.run(count_work(tool_parser, [start, *[repeated] * count, end])) for count in (40, 320))
    return max(after / before / 8 for before, after in zip(short, long))


@pytest.mark.parametrize("shape", SHAPES)
def test_work_per_chunk_does_not_grow(patched, shape):
    assert patched.run(growth, "qwen3_coder", shape) < 1.05


def test_the_count_notices_vllms_own_quadratic_path(patched):
    assert patched.run(growth, "hermes", "content") > 1.3
