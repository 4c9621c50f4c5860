---
format: 1
name: engine_fixes
description: Repairs chunked prefill, prefix caching and token counts in vLLM 0.6.3, and prefills without Triton or xformers.
requires:
  packages: {vllm: "==0.6.3"}
conflicts: [bi100_qwen36]

# CoreX has its own xformers.py, paged_attn.py, model_runner.py and async_llm_engine.py. They get appended bindings, and
# one import as an anchor. The other files are the same there as upstream.
steps:
  - copy: {src: engine_fixes, dest: vllm/engine_fixes/}
    why: The code that the other steps call. It can go with the last of them.

  # Prefill attention
  - edit:
      path: vllm/__init__.py
      find: "from vllm.engine.arg_utils import"
      replace: |-
        from vllm.engine_fixes.optional_triton import load_triton_utils

        load_triton_utils()

        from vllm.engine.arg_utils import
    why: >-
      vLLM cannot be imported beside a recent Triton, nor run tensor-parallel without one.
      It can go where Triton is the version that vLLM 0.6.3 was built for.
  - append:
      path: vllm/attention/ops/paged_attn.py
      content: |


        from vllm.engine_fixes.prefill import bind_cached_prefix

        bind_cached_prefix(PagedAttention)
    why: >-
      Prefill over a cached prefix is a Triton kernel, which hangs a BI-V100 and is not even imported there.
      It can go where that kernel runs.
  - append:
      path: vllm/attention/ops/paged_attn.py
      content: |


        from vllm.engine_fixes.head_sizes import bind_head_sizes

        bind_head_sizes(PagedAttention)
    why: vLLM refuses all but its own kernels' head sizes, also where hot_path's run. It can go when vLLM asks the ops.
  - edit:
      path: vllm/attention/backends/xformers.py
      find: "from dataclasses import"
      replace: |-
        from vllm.engine_fixes import optional_xformers

        optional_xformers.add_placeholders()

        from dataclasses import
    why: The backend imports xformers even when PyTorch does its prefill. It can go with the next step.
  - append:
      path: vllm/attention/backends/xformers.py
      content: |


        from vllm.engine_fixes.prefill import bind_backend

        bind_backend(XFormersImpl, has_kernel=optional_xformers.remove_placeholders())
    why: >-
      Prefill needs xformers, and the CoreX kernel behind it fails for head sizes over 128.
      It can go where xformers is installed and serves the model's head size.

  # Chunked prefill with prefix caching
  - append:
      path: vllm/worker/model_runner.py
      content: |


        from vllm.engine_fixes.prefix_cache import bind_input_builder

        bind_input_builder(ModelInputForGPUBuilder)
    why: >-
      After a cache hit, later chunks get a block table that lacks the earlier chunks.
      It can go when vLLM gives every chunk its whole block table.
  - append:
      path: vllm/core/block_manager_v2.py
      content: |


        from vllm.engine_fixes.prefix_cache import bind_block_manager

        bind_block_manager(BlockSpaceManagerV2)
    why: >-
      A request that is cancelled in mid-prefill leaves unwritten blocks in the cache, and its retry gets a wrong answer.
      So does an answer that a waiting prompt repeats. It can go when vLLM caches a block only after computing it.
  - append:
      path: vllm/core/scheduler.py
      content: |


        from vllm.engine_fixes.prefix_cache import bind_preemption

        bind_preemption(Scheduler, PreemptionMode.RECOMPUTE)
    why: A request that is swapped out in mid-prefill does the same to others. It can go with the previous step.

  # prompt_logprobs and echo
  - append:
      path: vllm/core/scheduler.py
      content: |


        from vllm.engine_fixes import prompt_logprobs
    why: The next two steps call it, and it can go with them.
  - edit:
      path: vllm/core/scheduler.py
      find: "            do_sample = True\n"
      replace: |2
                    if prompt_logprobs.are_pending(seq_group):
                        common_computed_block_nums = []

                    do_sample = True
    why: >-
      A cached prefix has no logits, so prompt_logprobs over one kills the engine.
      It can go when vLLM runs the whole prompt of such a request.
  - edit:
      path: vllm/core/scheduler.py
      find: "sampling_params=seq_group.sampling_params,"
      replace: "sampling_params=prompt_logprobs.sampling_params(seq_group),"
    why: The preemption of such a request kills the engine too. It can go when vLLM scores a prompt only once.
  - edit:
      path: vllm/model_executor/sampling_metadata.py
      find: "        if do_penalties:\n            for seq_group in sampling_metadata.seq_groups:\n"
      replace: |2
                if do_penalties:
                    for seq_group in sampling_metadata.seq_groups:
                        sampling_params = seq_group.sampling_params
    why: Beside such a request, another's penalties land in the wrong row. It can go when vLLM reads each one's parameters.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: &scores "prompt_logprobs=final_res.prompt_logprobs,"
      replace: &finite_scores "prompt_logprobs=finite(final_res.prompt_logprobs),"
    why: A prompt's token outside top_k or top_p makes the response a 500. It can go when vLLM bounds its score.
  - edit: {path: vllm/entrypoints/openai/serving_completion.py, find: *scores, replace: *finite_scores}
    why: The same for a completion. It can go with the previous step.
  - append:
      path: vllm/entrypoints/openai/serving_chat.py
      content: &import_finite |


        from vllm.engine_fixes.prompt_logprobs import finite
    why: The last two steps call it, and it can go with them.
  - append: {path: vllm/entrypoints/openai/serving_completion.py, content: *import_finite}
    why: The same for a completion. It can go with the previous step.
  - edit:
      path: vllm/entrypoints/openai/serving_completion.py
      find: "and not request.use_beam_search)"
      replace: "and not request.use_beam_search and not request.echo)"
    why: A stream with echo breaks off, so it comes as one chunk. It can go when vLLM streams the prompt.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: |2
        if self.stream \
                        else RequestOutputKind.FINAL_ONLY,
                    guided_decoding=guided_decoding,
                    logit_bias=self.logit_bias,
      replace: |2
        if self.stream and not self.echo \
                        else RequestOutputKind.FINAL_ONLY,
                    guided_decoding=guided_decoding,
                    logit_bias=self.logit_bias,
    why: That chunk needs the whole answer. It can go with the previous step.

  # Several choices
  - append:
      path: vllm/core/block/common.py
      content: |


        from vllm.engine_fixes.choices import blocks_up_to as get_all_blocks_recursively
    why: With n=2, a prompt of about 16,000 tokens ends the engine with a RecursionError. It can go when vLLM loops.
  - append:
      path: vllm/core/block/prefix_caching_block.py
      content: |


        from vllm.engine_fixes.choices import bind_caching_allocator

        bind_caching_allocator(PrefixCachingBlockAllocator)
    why: With prefix caching, the hashes of those blocks recurse as well. It can go when vLLM forks them with their hashes.
  - append:
      path: vllm/core/block/prefix_caching_block.py
      content: |


        from vllm.engine_fixes.choices import bind_access_times

        bind_access_times(PrefixCachingBlockAllocator)
    why: With prefix caching, cancelling a request that is swapped out kills the engine. It can go when vLLM frees such blocks.
  - append:
      path: vllm/core/scheduler.py
      content: |


        from vllm.engine_fixes.choices import bind_scheduler

        bind_scheduler(Scheduler)
    why: >-
      Beside a chunked prompt, a request with n=2 can overdraw the step's tokens, which an assertion turns into a dead engine.
      It can go when vLLM checks the budget for such a request.
  - edit:
      path: vllm/outputs.py
      find: "        if len(seqs) == 1:\n"
      replace: "        if len(seqs) <= (sampling_params._real_n or sampling_params.n):\n"
    why: >-
      With logprobs, a stream numbers its choices by their scores so far, so their texts change places.
      It can go when vLLM keeps each choice's index.
  - edit:
      path: vllm/outputs.py
      find: "seqs.index(seq), output_text,"
      replace: "i, output_text,"
    why: With best_of, a chat's only choice may have the index 3. It can go when vLLM counts from 0.
  - edit:
      path: vllm/sampling_params.py
      find: "            self._real_n = self.n\n"
      replace: |2
                    self._real_n = self._real_n or self.n
                    if self.best_of > self.n and self.logprobs is None:
                        self.logprobs = 0
    why: >-
      A copy of the parameters forgets n, so best_of returns every candidate, and without logprobs all score the same.
      It can go when vLLM returns the best.

  # Seeds
  - append:
      path: vllm/model_executor/layers/sampler.py
      content: |


        from vllm.engine_fixes.seeds import with_own_draws

        _multinomial = with_own_draws(_multinomial)
    why: >-
      A seeded answer depends on the other requests in its batch, and kills the engine if it ends as one with n=2 begins.
      It can go when vLLM keeps their draws apart.
  - edit:
      path: vllm/model_executor/sampling_metadata.py
      find: "            if sampling_params.seed is not None:\n"
      replace: |2
                    if generators and seq_group_metadata.seq_data[next(iter(seq_ids))].get_output_len():
                        generator = generators.get(seq_group_metadata.request_id)
                    if generator is None and sampling_params.seed is not None:
    why: After a preemption, a seeded answer draws its first numbers again. It can go when vLLM keeps the generator.

  # CUDA graphs
  - append:
      path: vllm/worker/model_runner.py
      content: |


        from vllm.engine_fixes.cuda_graphs import bind_graph_choice

        bind_graph_choice(ModelInputForGPUBuilder)
    why: >-
      Without --enforce-eager, the first decode past --max-seq-len-to-capture kills the engine.
      It can go when vLLM passes the decode length to _get_cuda_graph_pad_size.

  # Steps that produce no token
  - edit:
      path: vllm/sequence.py
      find: "return self.data._cached_all_token_ids[-num_new_tokens:]"
      replace: "return self.data._cached_all_token_ids[self.get_len() - num_new_tokens:]"
    why: >-
      With no new token the slice [-0:] is the whole sequence, so each prefill chunk adds the prompt to completion_tokens.
      It can go when vLLM returns an empty delta.
  - edit:
      path: vllm/outputs.py
      find: "output_logprobs[-num_output_tokens:]"
      replace: "output_logprobs[len(output_logprobs) - num_output_tokens:]"
    why: The same slice repeats all log-probabilities of a finished choice. It can go with the previous step.

  # Usage
  - edit:
      path: vllm/sequence.py
      find: "    model_execute_time: Optional[float] = None\n"
      replace: |2
            model_execute_time: Optional[float] = None
            num_cached_tokens: Optional[int] = None
    why: Carries the size of the cache hit from the scheduler to the server. It can go when vLLM reports cached_tokens.
  - edit:
      path: vllm/core/scheduler.py
      find: "                is_first_prefill = num_computed_tokens == 0\n"
      replace: |2
                        is_first_prefill = num_computed_tokens == 0
                        # Only once: after a preemption a request would hit its own blocks.
                        if seq_group.metrics.num_cached_tokens is None:
                            seq_group.metrics.num_cached_tokens = (
                                len(common_computed_block_nums) * self.cache_config.block_size)
    why: Only the scheduler knows the size of the cache hit. It can go when vLLM reports cached_tokens.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "class UsageInfo(OpenAIBaseModel):\n"
      replace: |
        class PromptTokensDetails(OpenAIBaseModel):
            cached_tokens: int


        class UsageInfo(OpenAIBaseModel):
            prompt_tokens_details: Optional[PromptTokensDetails] = None
    why: The response has no field for cached tokens. It can go when vLLM reports cached_tokens.
  - append:
      path: vllm/entrypoints/openai/serving_chat.py
      content: &import_usage |


        from vllm.engine_fixes.usage import total as total_usage
    why: The next two steps call it, and it can go with them.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "        request_metadata.final_usage_info = usage\n"
      replace: |2
                usage = total_usage(num_prompt_tokens, num_generated_tokens, [final_res])
                request_metadata.final_usage_info = usage
    why: Reports cached_tokens for a plain chat. It can go when vLLM does.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "usage=final_usage)"
      replace: "usage=total_usage(num_prompt_tokens, sum(previous_num_tokens), [res]))"
    why: >-
      Reports cached_tokens for a streamed chat, and counts every choice where vLLM counts the last.
      It can go when vLLM does both.
  - append:
      path: vllm/entrypoints/openai/serving_completion.py
      content: *import_usage
    why: The next steps in this file call it, and it can go with them.
  - edit:
      path: vllm/entrypoints/openai/serving_completion.py
      find: "        request_metadata.final_usage_info = usage\n"
      replace: |2
                usage = total_usage(num_prompt_tokens, num_generated_tokens, final_res_batch)
                request_metadata.final_usage_info = usage
    why: Reports cached_tokens for a plain completion. It can go when vLLM does.
  - edit:
      path: vllm/entrypoints/openai/serving_completion.py
      find: |2
                try:
                    async for prompt_idx, res in result_generator:
      replace: |2
                latest: Dict[int, RequestOutput] = {}
                try:
                    async for prompt_idx, res in result_generator:
                        latest[prompt_idx] = res
    why: Keeps each prompt's metrics for the next step, and can go with it.
  - edit:
      path: vllm/entrypoints/openai/serving_completion.py
      find: |2
                            choices=[],
                            usage=usage,
      replace: |2
                            choices=[],
                            usage=total_usage(sum(num_prompt_tokens), sum(previous_num_tokens), latest.values()),
    why: >-
      Reports cached_tokens for a streamed completion, and counts every prompt and choice where vLLM counts the last.
      It can go when vLLM does both.

  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "continuous_usage_stats: Optional[bool] = True"
      replace: "continuous_usage_stats: Optional[bool] = False"
    why: Each chunk of a stream would count the prompt again. It can go when vLLM, as OpenAI, gives the usage once.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: |2
                                # handle usage stats if requested & if continuous
                                if (request.stream_options
                                        and request.stream_options.include_usage):
                                    if request.stream_options.continuous_usage_stats:
                                        completion_tokens = len(output.token_ids)
      replace: |2
                                if request.stream_options and request.stream_options.include_usage:
                                    if request.stream_options.continuous_usage_stats:
                                        completion_tokens = previous_num_tokens[i]
    why: With continuous_usage_stats, a chat's chunk counts only its own tokens. It can go when vLLM gives the sum so far.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "completion_tokens = len(output.token_ids)"
      replace: "completion_tokens = previous_num_tokens[i]"
    why: The same for a choice's last chunk. It can go with the previous step.

  # max_completion_tokens
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "    # doc: end-chat-completion-extra-params\n"
      replace: |2
            # doc: end-chat-completion-extra-params

            max_completion_tokens: Optional[int] = Field(default=None, ge=1)

            @model_validator(mode="after")
            def apply_max_completion_tokens(self):
                if self.max_completion_tokens is not None:
                    self.max_tokens = self.max_completion_tokens
                return self
    why: OpenAI's clients send this in place of max_tokens, and vLLM answers 400. It can go when vLLM knows the field.

  # Fields that are null
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "        error_check_ret = await self._check_model(request)\n"
      replace: |2
                if request.logprobs and request.top_logprobs is None:
                    request.top_logprobs = 0

                error_check_ret = await self._check_model(request)
    why: vLLM ignores logprobs beside a top_logprobs of null. It can go when vLLM takes that for 0.
  - edit:
      path: vllm/entrypoints/openai/serving_completion.py
      find: "        result_generator = merge_async_iterators(\n"
      replace: |2
                if request.max_tokens is None:  # from here on it is only compared with 0
                    request.max_tokens = self.max_model_len

                result_generator = merge_async_iterators(
    why: With a max_tokens of null, vLLM makes the whole answer and then fails. It can go when vLLM sends it.

  # Half a character
  - edit:
      path: vllm/entrypoints/openai/serving_engine.py
      find: "        if truncate_prompt_tokens is None:\n            encoded ="
      replace: |2-
                prompt = prompt.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

                if truncate_prompt_tokens is None:
                    encoded =
    why: >-
      An agent that shortens a tool's output may cut an emoji in two, and vLLM then answers 500 to each later turn.
      It can go when the tokenizer takes half a surrogate pair.

  # json_schema
  - append:
      path: vllm/entrypoints/openai/protocol.py
      content: |


        from vllm.engine_fixes.schemas import refuse_schema
    why: The next two steps call it, and it can go with them.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "            prompt_logprobs = self.top_logprobs\n"
      replace: |2
                    prompt_logprobs = self.top_logprobs

                refuse_schema(self)
    why: vLLM answers a chat with 200, and ignores its schema. It can go when vLLM enforces it.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "            prompt_logprobs = self.logprobs\n"
      replace: |2
                    prompt_logprobs = self.logprobs

                refuse_schema(self)
    why: The same for a completion. It can go with the previous step.

  # Time that grows with the context
  - append:
      path: vllm/core/evictor_v2.py
      content: |


        from vllm.engine_fixes.eviction import with_heap

        LRUEvictor = with_heap(LRUEvictor)
    why: Once the prefix cache is full, a prompt of 128K tokens holds up the engine for 3 s. It can go when vLLM has a heap.
  - edit:
      path: vllm/transformers_utils/detokenizer.py
      find: "previous_tokens = all_input_ids[:-1]"
      replace: "previous_tokens = []"
    why: For each token, vLLM copies all earlier ones for a function that reads none. It can go when vLLM does not.

  # Requests that harm others
  - append:
      path: vllm/engine/llm_engine.py
      content: |


        from vllm.engine_fixes import admission

        admission.bind_engine(LLMEngine)
    why: >-
      A token id outside the vocabulary ends the engine, and more choices than --max-num-seqs hold up all later requests
      for good. It can go when vLLM refuses both.
  - append:
      path: vllm/engine/async_llm_engine.py
      content: |


        from vllm.engine_fixes.admission import bind_async_engine

        bind_async_engine(_AsyncLLMEngine)
    why: >-
      With --disable-frontend-multiprocessing, a bad pattern or schema ends the engine.
      It can go when vLLM fails that request alone.
  - append:
      path: vllm/entrypoints/openai/protocol.py
      content: |


        from vllm.engine_fixes.admission import bind_beam_search

        bind_beam_search(ChatCompletionRequest)
        bind_beam_search(CompletionRequest)
    why: Beam search ignores stops, penalties and schemas. It can go when vLLM honours or refuses them.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: &beams "self.engine_client.beam_search(\n"
      replace: &whole_beams "beam_search(self.engine_client,\n"
    why: A beam has no finish_reason, shows its end mark, and counts the prompt as its tokens. It can go when it does not.
  - edit: {path: vllm/entrypoints/openai/serving_completion.py, find: *beams, replace: *whole_beams}
    why: The same for a completion. It can go with the previous step.
  - append:
      path: vllm/entrypoints/openai/serving_chat.py
      content: &import_beams |

        from vllm.engine_fixes.beams import beam_search
    why: The last two steps call it, and it can go with them.
  - append: {path: vllm/entrypoints/openai/serving_completion.py, content: *import_beams}
    why: The same for a completion. It can go with the previous step.

imports:
  - vllm.engine_fixes.prefill
  - vllm.attention.backends.xformers
  - vllm.worker.model_runner
  - vllm.core.block_manager_v2
  - vllm.entrypoints.openai.serving_chat
  - vllm.entrypoints.openai.serving_completion

checks:
  - name: engine_fixes_usage
    request:
      path: /v1/completions
      body: {prompt: "One, two,", max_tokens: 3, ignore_eos: true, temperature: 0}
    expect:
      - status == `200`
      - body.usage.completion_tokens == `3`
      - body.usage.prompt_tokens_details.cached_tokens == `0`

  - name: engine_fixes_max_completion_tokens
    request:
      path: /v1/chat/completions
      body:
        messages: [{role: user, content: Count to ten.}]
        chat_template: "One, two,"  # a base model has none
        max_completion_tokens: 3
        ignore_eos: true
    expect:
      - status == `200`
      - body.usage.completion_tokens == `3`

  # vLLM's CPU executor turns prefix caching and chunked prefill off, whatever the flags say.
  - name: engine_fixes_cached_tokens
    when: >-
      platform != 'cpu' && args."enable-prefix-caching" && to_number(args."max-model-len" || `512`) >= `512`
    requests:
      first: &repeated
        path: /v1/completions
        body: {prompt: {$repeat: [" cache", 200]}, max_tokens: 1, temperature: 0}
      second: *repeated
    expect:
      - first.status == `200` && second.status == `200`
      - second.body.usage.prompt_tokens_details.cached_tokens > `0`
      - second.body.usage.prompt_tokens_details.cached_tokens < second.body.usage.prompt_tokens

  # A short prompt, then a longer one that starts with it: three chunks of the default 512 tokens after a cache hit.
  - name: engine_fixes_chunked_prefill
    when: >-
      platform != 'cpu' && args."enable-chunked-prefill" && to_number(args."max-model-len" || `2048`) >= `2048`
    requests:
      first:
        path: /v1/completions
        body: {prompt: {$repeat: [" one", 100]}, max_tokens: 1, temperature: 0}
      second:
        path: /v1/completions
        body:
          prompt: {$repeat: [" one", 1500]}
          max_tokens: 3
          ignore_eos: true
          temperature: 0
          stream: true
          stream_options: {include_usage: true}
    expect:
      - first.status == `200` && second.status == `200` && second.done
      - second.events[-1].usage.completion_tokens == `3`
