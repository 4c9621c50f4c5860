---
format: 1
name: qwen3_5
description: Adds the text model of Qwen3.5 and Qwen3.6, with experts and dense, to vLLM 0.6.3.
requires:
  packages: {vllm: "==0.6.3", transformers: ">=4.55.3,<5"}
  packs: [engine_fixes, hot_path]
conflicts: [bi100_qwen36]

# Every file that this pack changes is the same in CoreX 3.2.3 as upstream.
steps:
  - copy: {src: qwen3_5, dest: vllm/qwen3_5/}
    why: The model, and the code that the other steps call. The whole pack can go when vLLM has this model.

  # Loading
  - append:
      path: vllm/model_executor/models/__init__.py
      content: |


        from vllm.qwen3_5.registration import register

        register(ModelRegistry)
    why: Neither vLLM nor transformers 4 knows the model. It can go when both do.
  - append:
      path: vllm/entrypoints/openai/cli_args.py
      content: |


        from vllm.qwen3_5 import preflight

        validate_parsed_serve_args = preflight.after(validate_parsed_serve_args)
    why: >-
      A rehearsal ends with this check of the flags, so a checkpoint that cannot load is refused while the old server runs.
      It can go with the model.
  - edit:
      path: vllm/transformers_utils/tokenizer.py
      find: "            tokenizer = AutoTokenizer.from_pretrained(\n"
      replace: |2
                    from vllm.qwen3_5.tokenizer import load

                    tokenizer = load(
    why: transformers 4 cannot read a tokenizer_config.json that version 5 has written. It can go with transformers 5.
  - edit:
      path: vllm/worker/cpu_worker.py
      find: "self.num_layers = model_config.get_num_layers("
      replace: "self.num_layers = model_config.get_num_attention_layers("
    why: On a CPU, vLLM makes a KV cache for every layer. It can go when vLLM counts attention layers, as on a GPU.
  - edit:
      path: vllm/worker/cpu_worker.py
      find: " num_layers = model_config.get_num_layers("
      replace: " num_layers = model_config.get_num_attention_layers("
    why: The same count gives the size of a block. It can go with the previous step.

  # The delta-rule states: the scheduler plans each step, and the plan travels with the batch to every rank.
  - edit:
      path: vllm/engine/llm_engine.py
      find: "        self.model_executor = executor_class(\n"
      replace: |2
                from vllm.qwen3_5.engine import scheduler_class

                Scheduler = scheduler_class(self)

                self.model_executor = executor_class(
    why: >-
      vLLM's scheduler knows only the KV cache, so a state would be wrong after a cache hit, a fork or a swap.
      It can go when vLLM schedules hybrid models.
  - edit:
      path: vllm/sequence.py
      find: "    num_speculative_tokens: Optional[int] = None\n"
      replace: |2
            num_speculative_tokens: Optional[int] = None
            state_step: Optional[Any] = None
    why: Carries the plan from the scheduler to the first rank. It can go with the previous step.
  - edit:
      path: vllm/worker/worker_base.py
      find: "    num_steps: int = 1\n"
      replace: |2
            num_steps: int = 1
            state_step: Optional[Any] = None
    why: Holds the plan in a rank. It can go when vLLM schedules hybrid models.
  - edit:
      path: vllm/worker/worker_base.py
      find: "            \"num_steps\": self.num_steps,\n"
      replace: |2
                    "num_steps": self.num_steps,
                    "state_step": self.state_step,
    why: Sends the plan to the other ranks. It can go with the previous step.
  - edit:
      path: vllm/worker/worker_base.py
      find: "            num_steps=tensor_dict.pop(\"num_steps\"),\n"
      replace: |2
                    num_steps=tensor_dict.pop("num_steps"),
                    state_step=tensor_dict.pop("state_step"),
    why: Receives the plan there. It can go with the previous step.
  - append:
      path: vllm/worker/worker.py
      content: |


        from vllm.qwen3_5.worker import bind_worker

        bind_worker(Worker)
    why: Allocates the states on a GPU, and carries the plan out. It can go when vLLM schedules hybrid models.
  - append:
      path: vllm/worker/cpu_worker.py
      content: |


        from vllm.qwen3_5.worker import bind_worker

        bind_worker(CPUWorker)
    why: The same on a CPU. It can go with the previous step.

  # Images
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            conversation, mm_data_future = parse_chat_messages_futures(\n"
      replace: &refuse_media |2
                    from vllm.qwen3_5.media import refusal

                    if reason := refusal(request.messages, model_config):
                        return self.create_error_response(reason)

                    conversation, mm_data_future = parse_chat_messages_futures(
    why: vLLM answers an image with "Unknown model type". It can go when the vision model is served too.
  - edit:
      path: vllm/entrypoints/openai/serving_tokenization.py
      find: "            conversation, mm_data_future = parse_chat_messages_futures(\n"
      replace: *refuse_media
    why: /tokenize answers an image with status 500. It can go with the previous step.

imports:
  - vllm.qwen3_5.model
  - vllm.qwen3_5.engine
  - vllm.worker.worker
  - vllm.entrypoints.openai.serving_tokenization

checks:
  # Many chunks of the delta rule, then its recurrent form. The server cannot encode log-probabilities that are NaN.
  - name: qwen3_5_finite
    when: to_number(args."max-model-len" || `512`) >= `512`
    request:
      path: /v1/completions
      body: {prompt: {$repeat: [" one", 200]}, max_tokens: 4, ignore_eos: true, temperature: 0, logprobs: 1}
    expect:
      - status == `200`
      - length(body.choices[0].logprobs.token_logprobs[?@ > `-100`]) == `4`

  - name: qwen3_5_kernels_called
    description: Each rank of the model has called hot_path's kernels for its layers. Remove any pack that replaces them.
    inspect: processes
    expect:
      - "length(processes[?records.qwen3_5.delta_rule && !contains(records.hot_path.called, 'delta_rule_prefill')]) == `0`"
      - "length(processes[?records.qwen3_5.delta_rule && !contains(records.hot_path.called, 'delta_rule_decode')]) == `0`"
      - "length(processes[?records.qwen3_5.experts && !contains(records.hot_path.called, 'routed_experts')]) == `0`"
