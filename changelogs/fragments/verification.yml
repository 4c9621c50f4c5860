---
breaking_changes:
  - >-
    A release with the same model and flags reverts if it is five times as slow as the last good one. To allow any speed
    as before, set ``vllm_max_slowdown`` to ``100``.
  - >-
    A release reverts if it refuses log-probabilities, a chat or another probe that the last good release answered, or a
    chat although its model has a template. If that is meant, deploy once with the variable that the failure names.
  - >-
    A new ``generation_config.json`` or chat template, a pack's edit of the model, a KV cache of 16 bits and another
    kernel for quantised weights no longer excuse other numbers. If they are meant to change, deploy once with
    ``vllm_expect_change=true``.
  - >-
    ``compare`` refuses a load that the server cannot take, and fails if it has measured nothing. Correct ``vllm_load``.
  - >-
    A server with a key fails verification if ``/tokenize`` or ``/detokenize`` answers without it, as on one that 0.1.0
    started. Deploy once with ``vllm_force_restart=true``.
minor_changes:
  - >-
    ``vllm_agreement: serial`` sends every probe and check one prompt at a time, for a server that dies of two prefills
    in one step. A probe that ends a new server is named.
  - The report says how many times as slow a new release is, from 1.5 times.
bugfixes:
  - A server in service gets one request at a time, with one prompt in each.
  - The last numbers that a node has seen are kept across releases that give none, or that are not probed.
  - A server with ``presence_penalty`` or ``frequency_penalty`` as its default no longer fails the probes.
  - >-
    A model with experts or quantised weights gets its own limit also by its name on a hub, with ``hf_quant_config.json``
    and its kin, and under any usual name for the number of experts.
  - Log-probabilities that are NaN, and a long context whose answer is no plain text, no longer pass.
