---
format: 1
name: qwen3_6
description: Everything that vLLM 0.6.3 needs to serve Qwen3.5 and Qwen3.6, with images, thinking and tools.
includes: [honor_host, engine_fixes, hot_path, paged_attention_v2, qwen3_parsers, qwen3_5]

env:
  # A rank has so few heads that even a short context decodes faster in parallel pieces.
  FLEETOPS_PAGED_ATTENTION_V2_THRESHOLD: "512"
