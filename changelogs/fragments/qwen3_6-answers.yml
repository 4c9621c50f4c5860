---
minor_changes:
  - >-
    qwen3_5 - Batches run ahead also while a sequence fills a block. Decoding without CUDA graphs makes fewer calls from
    Python, and the chunks in the midst of a prompt skip the last layer's attention.
bugfixes:
  - >-
    engine_fixes - An answer no longer takes over an unwritten block of a waiting prompt that repeats it, which made the
    rest of the answer wrong.
  - qwen3_5 - Transparent parts of a picture are white, and 16 bits of grey are scaled. They were often black, or all white.
  - qwen3_5 - With chunked prefill, ``echo`` and ``prompt_logprobs`` take 128 tokens a step, so that their logits fit.
  - >-
    qwen3_parsers - A line such as ``<parameter=path>`` in a value neither cuts it nor replaces an argument. Types such
    as ``int`` and ``dict``, and ``additionalProperties``, type a tool's arguments.
breaking_changes:
  - >-
    engine_fixes - A stream gives its usage only in its last chunk, as OpenAI does. For the sum so far in each chunk, send
    ``continuous_usage_stats`` in ``stream_options``.
  - >-
    qwen3_5 - Sampling that a request leaves out comes from the checkpoint's ``generation_config.json``. To sample as
    before, send ``temperature``, ``top_k`` and ``top_p``.
  - >-
    qwen3_parsers - With ``guided_grammar``, or another form and ``max_tokens`` under 32, the template closes the
    thinking. Such a request that asks to think gets status 400. Switch thinking off, or raise ``max_tokens``.
