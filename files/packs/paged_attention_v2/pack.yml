---
format: 1
name: paged_attention_v2
description: Partitioned decode attention for long contexts, with a configurable switch from V1.
requires:
  packages:
    vllm: "==0.6.3"

steps:
  - copy: {src: paged_attention_v2, dest: vllm/paged_attention_v2/}
  - append:
      path: vllm/_custom_ops.py
      content: |


        from vllm.paged_attention_v2 import binding as _paged_attention_v2_binding  # noqa: E402

        _paged_attention_v2_binding.bind(globals())
    why: >-
      The CoreX fork forces V1 and its V2 only raises. The switch sits in the two ops, so it holds
      whichever paged_attn.py calls them: upstream's, the fork's or that of bi100_qwen36.

imports: [vllm._custom_ops]

# Only bi100_qwen36 reads these. Without them its paged_attn.py decodes long contexts itself and never calls the ops.
env:
  BI100_FORCE_PAGED_ATTN_V2: "1"
  BI100_PYTORCH_DECODE_THRESHOLD: "262144"

forbid_log: ["Error in calling custom op"]

checks:
  - name: paged_attention_v2_bound
    inspect: processes
    expect:
      - "length(processes) > `0`"
      - "length(processes[?records.paged_attention_v2.backend]) == length(processes)"

  # Decodes past the default threshold. The server cannot encode log-probabilities that are NaN.
  - name: paged_attention_v2_long_context
    when: platform != 'cpu' && to_number(args."max-model-len" || `0`) >= `16384`
    request:
      path: /v1/completions
      body: {prompt: {$repeat: [" one", 8300]}, max_tokens: 3, ignore_eos: true, temperature: 0, logprobs: 1}
    expect:
      - status == `200`
      - body.usage.prompt_tokens > `8192`
      - length(body.choices[0].logprobs.token_logprobs[?@ > `-100`]) == `3`
