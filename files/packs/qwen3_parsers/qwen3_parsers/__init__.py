"""The chat API as Qwen3's clients use it, for vLLM 0.6.3. Installed as `vllm.qwen3_parsers`.

A request goes through `protocol`, `chats` and `guiding`, and its outputs through `serving`.
A plain response is parsed as a stream of one chunk.
"""
