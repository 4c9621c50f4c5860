"""Qwen3's reasoning and tool calls for vLLM 0.6.3. Installed as `vllm.qwen3_parsers`.

Only `serving` and `tool_parser` import vLLM. A plain response is parsed as a stream of one chunk.
"""
