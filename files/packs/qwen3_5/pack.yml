---
format: 1
name: qwen3_5
description: Adds Qwen3.5 and Qwen3.6, with experts and dense, for text and images, to vLLM 0.6.3.
requires:
  packages: {vllm: "==0.6.3", transformers: ">=4.51.3,<5"}
  packs: [engine_fixes, hot_path]
conflicts: [bi100_qwen36]

# Of these files CoreX 3.2.3 changes only config.py, which gets an appended binding.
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
  - append:
      path: vllm/engine/llm_engine.py
      content: |


        from vllm.qwen3_5 import ahead

        ahead.bind_engine(LLMEngine)
    why: The GPU would wait while each step is scheduled. It can go when vLLM schedules ahead.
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

  # Images. vLLM's own path for them has neither chunked prefill nor prefix caching, so they travel with the plan.
  - append:
      path: vllm/config.py
      content: |


        from vllm.qwen3_5.vision_config import bind_model_config

        bind_model_config(ModelConfig)
    why: Reads the image processor's settings and the flags for images. It can go with the model.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            conversation, mm_data_future = parse_chat_messages_futures(\n"
      replace: &take_media |2
                    from vllm.qwen3_5.media import Media

                    media = Media(request, model_config, tokenizer)
                    try:
                        await media.take()
                    except ValueError as error:
                        return self.create_error_response(str(error))

                    conversation, mm_data_future = parse_chat_messages_futures(
    why: vLLM would fetch any URL, and then answer "Unknown model type". It can go with the model.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            assert prompt_inputs is not None\n"
      replace: |2
                    assert prompt_inputs is not None

                    if media.pictures:
                        tokens, mm_data = media.place(prompt_inputs["prompt_token_ids"])
                        prompt_inputs = self._validate_input(request, tokens, prompt_inputs["prompt"])
    why: A picture's tokens count towards the context's length. It can go with the previous step.
  - append:
      path: vllm/entrypoints/openai/serving_chat.py
      content: |


        from vllm.qwen3_5.sampling import bind_serving

        bind_serving(OpenAIServingChat)
    why: vLLM ignores the sampling that the checkpoint asks for. It can go when vLLM reads that.
  - append:
      path: vllm/entrypoints/openai/serving_completion.py
      content: |


        from vllm.qwen3_5.sampling import bind_serving

        bind_serving(OpenAIServingCompletion)
    why: The same for a completion. It can go with the previous step.
  - edit:
      path: vllm/entrypoints/openai/serving_tokenization.py
      find: "            conversation, mm_data_future = parse_chat_messages_futures(\n"
      replace: *take_media
    why: The same for /tokenize. It can go with the previous step.
  - edit:
      path: vllm/entrypoints/openai/serving_tokenization.py
      find: "        input_ids = prompt_input[\"prompt_token_ids\"]\n"
      replace: |2
                input_ids = prompt_input["prompt_token_ids"]
                if isinstance(request, TokenizeChatRequest) and media.pictures:
                    try:
                        input_ids, __ = media.place(input_ids)
                    except ValueError as error:
                        return self.create_error_response(str(error))
    why: /tokenize counts what a chat would. It can go with the previous step.

imports:
  - vllm.qwen3_5.model
  - vllm.qwen3_5.engine
  - vllm.qwen3_5.media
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

  # Otherwise a client's picture would be the first that the tower and its positions see on this device.
  - name: qwen3_5_image
    when: to_number(args."max-model-len" || `512`) >= `512`
    request:
      path: /v1/chat/completions
      body:
        messages:
          - role: user
            content:
              - type: image_url
                image_url:
                  detail: low
                  url: "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQMAAACQp+OdAAAAA1BMVEX/AAAZ\
                    4gk3AAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
        chat_template: "{{ messages[0].content }}"  # a base model has none
        max_tokens: 2
        ignore_eos: true
        temperature: 0
        logprobs: true
        top_logprobs: 1
    expect:
      - >-
        (status == `200` && length(body.choices[0].logprobs.content[?logprob > `-100`]) == `2`)
        || (status == `400` && contains(body.message, 'runs the text model only'))

  - name: qwen3_5_kernels_called
    description: Each rank of the model has called hot_path's kernels for its layers. Remove any pack that replaces them.
    inspect: processes
    expect:
      - "length(processes[?records.qwen3_5.delta_rule && !contains(records.hot_path.called, 'delta_rule_prefill')]) == `0`"
      - "length(processes[?records.qwen3_5.delta_rule && !contains(records.hot_path.called, 'delta_rule_decode')]) == `0`"
      - "length(processes[?records.qwen3_5.experts && !contains(records.hot_path.called, 'routed_experts')]) == `0`"
