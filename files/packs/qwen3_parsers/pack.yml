---
format: 1
name: qwen3_parsers
description: Adds the parsers qwen3_coder and qwen3, JSON schemas, and the request fields of today's clients to vLLM 0.6.3.
requires:
  packages: {vllm: "==0.6.3"}
conflicts: [bi100_qwen36]

# Of these files CoreX changes only api_server.py, which runs as __main__ and so cannot take an appended binding.
steps:
  - copy: {src: qwen3_parsers, dest: vllm/qwen3_parsers/}
    why: The code that the other steps call. It can go with the last of them.

  # Flags
  - append:
      path: vllm/entrypoints/openai/tool_parsers/__init__.py
      content: |

        import vllm.qwen3_parsers.tool_parser  # registers qwen3_coder
    why: vLLM has no parser for Qwen's XML-style calls. It can go when vLLM has qwen3_coder.
  - edit:
      path: vllm/entrypoints/openai/cli_args.py
      find: "    parser = AsyncEngineArgs.add_cli_args(parser)\n"
      replace: |2
            parser.add_argument(
                "--reasoning-parser",
                choices=["qwen3"],
                help="Return the model's thinking as reasoning_content.")

            parser = AsyncEngineArgs.add_cli_args(parser)
    why: vLLM has no --reasoning-parser. It can go when vLLM has the flag.
  - edit:
      path: vllm/entrypoints/openai/api_server.py
      find: "state.openai_serving_completion ="
      replace: |-
        state.openai_serving_chat.reasoning_parser = args.reasoning_parser
            state.openai_serving_completion =
    why: Hands the flag to the chat endpoint. It can go when vLLM has the flag.

  # Responses
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "class ChatMessage(OpenAIBaseModel):\n"
      replace: |
        class ChatMessage(OpenAIBaseModel):
            reasoning_content: Optional[str] = None
    why: A plain response has no field for reasoning. It can go when vLLM has reasoning parsers.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "class DeltaMessage(OpenAIBaseModel):\n"
      replace: |
        class DeltaMessage(OpenAIBaseModel):
            reasoning_content: Optional[str] = None
    why: A streamed response has no field for reasoning. It can go when vLLM has reasoning parsers.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "from vllm.pooling_params import PoolingParams\n"
      replace: |
        from vllm.pooling_params import PoolingParams
        from vllm.qwen3_parsers import protocol as qwen3
    why: The next steps use it, and it can go with them.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "    completion_tokens: Optional[int] = 0\n"
      replace: |2
            completion_tokens: Optional[int] = 0
            completion_tokens_details: Optional[qwen3.CompletionTokensDetails] = None
    why: The usage has no field for reasoning tokens. It can go when vLLM counts them.

  # Requests
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "class FunctionDefinition(OpenAIBaseModel):\n"
      replace: |
        class FunctionDefinition(OpenAIBaseModel):
            strict: Optional[bool] = Field(default=None, exclude=True)  # no part of the prompt
    why: vLLM answers 400 to a tool with strict. It can go when vLLM enforces that.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "class EmbeddingRequest(OpenAIBaseModel):\n"
      replace: |
        class ChatCompletionRequest(qwen3.ChatFields, ChatCompletionRequest):
            tool_choice: Union[Literal["none", "auto", "required"], ChatCompletionNamedToolChoiceParam]


        class CompletionRequest(qwen3.GuidedFields, CompletionRequest):
            pass


        class EmbeddingRequest(OpenAIBaseModel):
    why: >-
      vLLM answers 400 to the switches for thinking, to two values of tool_choice, and to messages that clients send back
      as they got them. It can go when vLLM takes them.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "TokenizeRequest = Union["
      replace: |-
        class TokenizeChatRequest(qwen3.PromptFields, TokenizeChatRequest):
            tools: Optional[List[ChatCompletionToolsParam]] = None


        TokenizeRequest = Union[
    why: /tokenize lacks fields that decide a chat's prompt. It can go when vLLM takes them there.

  # /tokenize
  - append:
      path: vllm/entrypoints/openai/serving_tokenization.py
      content: |


        from vllm.qwen3_parsers.chats import bind_tokenization, prepare, prompt_arguments
        from vllm.qwen3_parsers.messages import carry_reasoning

        bind_tokenization(OpenAIServingTokenization)
    why: /tokenize answers 500 to messages that the template refuses. It can go when vLLM answers 400, and with the next steps.
  - edit:
      path: vllm/entrypoints/openai/serving_tokenization.py
      find: "        if isinstance(request, TokenizeChatRequest):\n"
      replace: |2
                if isinstance(request, TokenizeChatRequest):
                    if reason := prepare(self, request, tokenizer):
                        return self.create_error_response(reason)

    why: /tokenize must count the prompt that the chat endpoint would make. It can go when that needs no preparing.
  - edit:
      path: vllm/entrypoints/openai/serving_tokenization.py
      find: "            if isinstance(tokenizer, MistralTokenizer):\n"
      replace: |2
                    carry_reasoning(request.messages, conversation)

                    if isinstance(tokenizer, MistralTokenizer):
    why: That prompt has the reasoning of earlier turns. It can go when vLLM passes that field on.
  - edit:
      path: vllm/entrypoints/openai/serving_tokenization.py
      find: "                    conversation=conversation,\n"
      replace: |2
                            conversation=conversation,
                            **prompt_arguments(request),
    why: It has the tools and the template's arguments too. It can go when vLLM passes them on.

  # Guided decoding
  - append:
      path: vllm/engine/llm_engine.py
      content: |


        from vllm.qwen3_parsers.guides.guide import bind_engine

        bind_engine(LLMEngine)
    why: >-
      vLLM ignores json_schema, and its backends leave no room to think, pass over limits in a schema, and can kill the
      engine. It can go when vLLM has structured outputs that follow reasoning.
  - append:
      path: vllm/entrypoints/openai/serving_completion.py
      content: |


        from vllm.qwen3_parsers.guiding import guide_completion
    why: The next step calls it, and it can go with that.
  - edit:
      path: vllm/entrypoints/openai/serving_completion.py
      find: "                self._log_inputs(request_id_item,\n"
      replace: |2
                        guide_completion(request, sampling_params)

                        self._log_inputs(request_id_item,
    why: Holds a completion to the form that it asks for. It can go with the binding of the engine.

  # The chat endpoint
  - append:
      path: vllm/entrypoints/openai/serving_chat.py
      content: |


        from vllm.qwen3_parsers.chats import prepare
        from vllm.qwen3_parsers.guiding import guide_chat
        from vllm.qwen3_parsers.messages import carry_reasoning
        from vllm.qwen3_parsers.serving import ChatParsers

        OpenAIServingChat.reasoning_parser = None  # run_batch has no such flag
    why: The remaining steps call these. It can go with them.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            tokenizer = await self.engine_client.get_tokenizer(lora_request)\n"
      replace: |2
                    tokenizer = await self.engine_client.get_tokenizer(lora_request)

                    if reason := prepare(self, request, tokenizer):
                        return self.create_error_response(reason)
    why: >-
      Qwen's templates refuse a second system message, and vLLM knows none of the new fields.
      It can go when vLLM takes these requests itself.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            tool_dicts = None if request.tools is None else [\n"
      replace: |2
                    carry_reasoning(request.messages, conversation)

                    tool_dicts = None if request.tools is None else [
    why: Qwen's templates show the model its reasoning between tool calls. It can go when vLLM passes that field on.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            self._log_inputs(request_id,\n"
      replace: |2
                    guide_chat(self, request, sampling_params, tokenizer, prompt_inputs["prompt_token_ids"], conversation)

                    self._log_inputs(request_id,
    why: Holds a chat's answer to the form that it asks for. It can go with the binding of the engine.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "        all_previous_token_ids: Optional[List[List[int]]]\n"
      replace: |2
                parsers = ChatParsers(self, request, tokenizer)
                if parsers.extracts_calls:
                    tool_choice_auto, tool_choice_function_name = False, None

                all_previous_token_ids: Optional[List[List[int]]]
    why: >-
      vLLM's streaming for tool parsers takes quadratic time, mixes up choices and never signals the end of the output,
      so qwen3_coder and a named tool go around it. It can go when vLLM has both parsers.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "                    delta_text = output.text\n"
      replace: |2
                            output = parsers.without_reasoning(output)
                            delta_text = output.text
    why: Takes the reasoning out of a streamed output. It can go when vLLM has reasoning parsers.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "elif tool_choice_auto:"
      replace: "elif tool_choice_auto and parsers.answering(output):"
    why: Keeps reasoning from vLLM's own tool parsers, such as hermes. It can go when vLLM has reasoning parsers.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "                    previous_num_tokens[i] += len(output.token_ids)\n"
      replace: |2
                            previous_num_tokens[i] += len(output.token_ids)

                            delta_message = parsers.delta(output, delta_message)
    why: Puts reasoning and calls into a streamed message. It can go when vLLM has both parsers.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "auto_tools_called = False\n                        if tool_parser:"
      replace: "auto_tools_called = parsers.ends_in_calls(output)\n                        if tool_parser:"
    why: Ends a stream with the reason tool_calls. It can go when vLLM has qwen3_coder.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "        for output in final_res.outputs:\n"
      replace: |2
                parsers = ChatParsers(self, request, tokenizer)
                for output in final_res.outputs:
                    output = parsers.without_reasoning(output)
    why: Takes the reasoning out of a plain output. It can go when vLLM has reasoning parsers.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            choices.append(choice_data)\n"
      replace: |2
                    parsers.complete(output, choice_data)
                    choices.append(choice_data)
    why: >-
      Puts the reasoning into a plain message, and keeps the finish reason of an output that was cut off.
      It can go when vLLM has both parsers.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "                final_usage_data = ("
      replace: |2-
                        parsers.count(final_usage_chunk.usage)
                        final_usage_data = (
    why: Counts a stream's reasoning tokens. It can go when vLLM does.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "        response = ChatCompletionResponse(\n"
      replace: |2
                parsers.count(usage)
                response = ChatCompletionResponse(
    why: Counts a plain response's reasoning tokens. It can go when vLLM does.

imports:
  - vllm.qwen3_parsers.serving
  - vllm.entrypoints.openai.api_server

# Each request brings its whole prompt as a template: a pattern that any trained model continues, so that the checks test
# the parsers and not the model's skill.
checks:
  - name: qwen3_reasoning
    when: args."reasoning-parser" == 'qwen3'
    requests:
      plain:
        path: /v1/chat/completions
        body: &thinking
          messages: [{role: user, content: Hello}]
          chat_template: {$repeat: ["\nTwo and two.\n</think>\n\nFour.\n<think>", 5]}
          max_tokens: 4
          temperature: 0
      streamed:
        path: /v1/chat/completions
        body: {<<: *thinking, stream: true}
      thinking_off:
        path: /v1/chat/completions
        body:
          messages: [{role: user, content: Hello}]
          chat_template: "<think>\n\n</think>\n\nOne, two,"
          max_tokens: 4
          temperature: 0
    expect:
      - plain.status == `200` && streamed.done && thinking_off.status == `200`
      - plain.body.choices[0].message.reasoning_content != `null`
      - length(streamed.events[].choices[].delta.reasoning_content) > `0`
      - thinking_off.body.choices[0].message.reasoning_content == `null`
      - thinking_off.body.choices[0].message.content != ''

  - name: qwen3_tool_call
    when: args."enable-auto-tool-choice" && args."tool-call-parser" == 'qwen3_coder'
    requests:
      plain:
        path: /v1/chat/completions
        body: &calling
          messages: [{role: user, content: Hello}]
          chat_template:
            $repeat: ["\n<tool_call>\n<function=wait>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\nAgain:", 5]
          tools:
            - type: function
              function: {name: wait, parameters: {type: object, properties: {days: {type: integer}}}}
          stop: [Again]
          max_tokens: 64
          temperature: 0
      streamed:
        path: /v1/chat/completions
        body: {<<: *calling, stream: true}
    expect:
      - plain.body.choices[0].finish_reason == 'tool_calls'
      - plain.body.choices[0].message.tool_calls[0].function.name == 'wait'
      - from_json(plain.body.choices[0].message.tool_calls[0].function.arguments).days == `3`
      - streamed.done && streamed.events[-1].choices[0].finish_reason == 'tool_calls'
      - streamed.events[].choices[].delta.tool_calls[].function == plain.body.choices[0].message.tool_calls[].function

  - name: qwen3_json_schema
    when: >-
      (args."reasoning-parser" == 'qwen3' || args."tool-call-parser" == 'qwen3_coder')
      && to_number(args."num-scheduler-steps" || `1`) == `1`
    request:
      path: /v1/completions
      body:
        prompt: "One, two,"
        response_format:
          type: json_schema
          json_schema:
            name: days
            schema: {type: object, properties: {days: {type: integer, minimum: 41, maximum: 41}}, required: [days]}
        guided_whitespace_pattern: ""
        max_tokens: 24
        temperature: 0
    expect:
      - status == `200`
      - from_json(body.choices[0].text).days == `41`
