"""Repairs for vLLM 0.6.3. Installed as `vllm.engine_fixes`; pack.yml says where each module is called from."""
