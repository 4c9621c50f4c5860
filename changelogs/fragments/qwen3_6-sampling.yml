---
bugfixes:
  - qwen3_5 - A request with ``min_p`` no longer ends the engine.
  - >-
    qwen3_5 - A ``temperature`` of 1 or a ``top_k`` of 50 in ``generation_config.json`` is used. Chats sampled at 0.7.
    A request that scores its prompt takes nothing from that file.
  - qwen3_5 - A picture with faulty EXIF tags is no longer refused as damaged.
  - >-
    engine_fixes - A seeded answer depends neither on the other requests nor on a preemption, and no longer ends the engine
    as a request with several choices begins. Penalties stay with their request beside one with ``echo`` or
    ``prompt_logprobs``.
  - engine_fixes - ``best_of`` returns the ``n`` likeliest answers, not all. ``logprobs`` holds beside a null ``top_logprobs``.
  - >-
    engine_fixes - These got status 500 or a broken stream, and are answered now: half a surrogate pair in a prompt, a
    streamed completion with ``echo``, one with a ``max_tokens`` of null, and a prompt's scores beside ``top_k`` or ``top_p``.
  - engine_fixes - A beam has a ``finish_reason``, and counts only its own tokens. A temperature over 1,000 gets status 400.
  - qwen3_parsers - An earlier call may have an empty list as its arguments.
breaking_changes:
  - >-
    qwen3_parsers - Status 400 answers ``documents`` that the chat template does not show, and an ``enable_thinking`` in
    ``chat_template_kwargs`` that is no boolean. Both were ignored. Put the documents into a message, and send true or false.
  - engine_fixes - Beam search with ``best_of``, ``logprobs`` or ``prompt_logprobs`` gets status 400. Leave them out.
