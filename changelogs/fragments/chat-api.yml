---
minor_changes:
  - >-
    The packs ``qwen3_parsers``, ``engine_fixes`` and ``extra_fields`` have changed, so the next deploy restarts each server
    that lists one of them.
  - >-
    ``qwen3_parsers`` enforces ``response_format``, ``guided_json``, ``guided_regex``, ``guided_choice``, ``strict`` tools and a
    named or required ``tool_choice``, after any thinking and beside tools. It needs neither outlines nor lm-format-enforcer for them.
  - >-
    ``qwen3_parsers`` takes several or late system messages, ``thinking``, ``reasoning_effort``, ``tool_choice: none``, an earlier
    turn's ``reasoning``, and earlier calls with an ``index`` or an object as arguments. ``/tokenize`` takes ``tools`` and
    ``chat_template_kwargs``, and ``usage`` counts reasoning tokens.
bugfixes:
  - With ``qwen3_parsers``, guided decoding no longer kills vLLM's CPU engine, and ``parallel_tool_calls`` is obeyed.
  - With ``engine_fixes``, a stream of several choices with log-probabilities no longer mixes their texts.
breaking_changes:
  - >-
    With ``qwen3_parsers`` and thinking on, a guided answer now follows the model's thinking, which may take half of
    ``max_tokens``. To get the answer at once, as before, switch thinking off in the request.
  - >-
    With ``qwen3_parsers``, a schema or pattern that cannot be enforced gets status 400, which names the keyword to leave out.
    So do tools beside a guided answer, unless the tool parser is ``qwen3_coder``; send ``tool_choice: none`` there.
  - >-
    With ``engine_fixes`` alone, a ``response_format`` of type ``json_schema`` gets status 400 and is no longer ignored. Add
    ``qwen3_parsers`` to ``vllm_packs`` to have it enforced, for any model.
  - >-
    ``extra_fields`` refuses an unknown field that would change the answer, and a near miss of a known one. Take the field that
    the error names out of the request, or add ``qwen3_parsers`` (``thinking``, ``reasoning``, ``strict``) or ``engine_fixes``
    (``max_completion_tokens``).
