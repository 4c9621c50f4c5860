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

env:
  # On NVIDIA GPUs vLLM would choose FlashAttention, which calls neither op. A CPU ignores this.
  VLLM_ATTENTION_BACKEND: XFORMERS
  # Only bi100_qwen36 reads these. Without them its paged_attn.py decodes long contexts itself and never calls the ops.
  BI100_FORCE_PAGED_ATTN_V2: "1"
  BI100_PYTORCH_DECODE_THRESHOLD: "262144"

forbid_log: ["Error in calling custom op"]

checks:
  - name: paged_attention_v2_bound
    inspect: processes
    expect:
      - "length(processes) > `0`"
      - "length(processes[?records.paged_attention_v2.backend]) == length(processes)"

  # Gives the next check a decode to judge, whichever other checks there are.
  - name: paged_attention_v2_request
    request:
      path: /v1/completions
      body: {prompt: "One,", max_tokens: 2, ignore_eos: true, temperature: 0}
    expect:
      - status == `200`

  - name: paged_attention_v2_called
    description: Decoding goes through the switch. If it does not, set VLLM_ATTENTION_BACKEND to XFORMERS.
    inspect: processes
    expect:
      - "length(processes[?records.paged_attention_v2.reached]) > `0`"

  # Decodes past the default threshold. The server cannot encode log-probabilities that are NaN.
  - name: paged_attention_v2_long_context
    when: &long platform != 'cpu' && to_number(args."max-model-len" || `0`) >= `16384`
    request:
      path: /v1/completions
      body: {prompt: {$repeat: [" one", 8300]}, max_tokens: 3, ignore_eos: true, temperature: 0, logprobs: 1}
    expect:
      - status == `200`
      - body.usage.prompt_tokens > `8192`
      - length(body.choices[0].logprobs.token_logprobs[?@ > `-100`]) == `3`

  - name: paged_attention_v2_long_context_called
    description: That context went through the switch, and paged_attn.py did not decode it some other way.
    when: *long
    inspect: processes
    expect:
      - "length(processes[?records.paged_attention_v2.reached > `8192`]) > `0`"

  # Some versions of paged_attn.py leave the ops above 32,768 tokens, whatever the environment says.
  - name: paged_attention_v2_longer_context
    when: &longer platform != 'cpu' && to_number(args."max-model-len" || `0`) >= `33000`
    request:
      path: /v1/completions
      body: {prompt: {$repeat: [" one", 32800]}, max_tokens: 2, ignore_eos: true, temperature: 0}
    expect:
      - status == `200`
      - body.usage.prompt_tokens > `32768`

  - name: paged_attention_v2_longer_context_called
    description: So did this one. If not, that paged_attn.py has its own way for long contexts; edit it, or drop this pack.
    when: *longer
    inspect: processes
    expect:
      - "length(processes[?records.paged_attention_v2.reached > `32768`]) > `0`"
