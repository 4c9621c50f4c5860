"""Qwen3.5 and Qwen3.6 for vLLM 0.6.3. Installed as `vllm.qwen3_5`; pack.yml says what calls it."""
