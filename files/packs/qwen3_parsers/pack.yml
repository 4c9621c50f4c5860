---
format: 1
name: qwen3_parsers
description: Adds --tool-call-parser qwen3_coder and --reasoning-parser qwen3 to vLLM 0.6.3.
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

  # Messages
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
        from vllm.qwen3_parsers.messages import AssistantMessageWithReasoning
    why: The next step uses it, and it can go with that.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "chat/create\n    messages: List[ChatCompletionMessageParam]"
      replace: "chat/create\n    messages: List[Union[ChatCompletionMessageParam, AssistantMessageWithReasoning]]"
    why: >-
      Clients send a response's message back in the next turn, and vLLM answers 400 to a field that it does not know.
      It can go when vLLM accepts reasoning_content.

  # The chat endpoint
  - append:
      path: vllm/entrypoints/openai/serving_chat.py
      content: |


        from vllm.qwen3_parsers.serving import ChatParsers, carry_reasoning

        OpenAIServingChat.reasoning_parser = None  # run_batch has no such flag
    why: The remaining steps call these. It can go with them.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "            tool_dicts = None if request.tools is None else [\n"
      replace: |2
                    carry_reasoning(request.messages, conversation)

                    tool_dicts = None if request.tools is None else [
    why: Qwen's templates show the model its reasoning between tool calls. It can go when vLLM passes that field on.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "        all_previous_token_ids: Optional[List[List[int]]]\n"
      replace: |2
                parsers = ChatParsers(self, request, conversation, tokenizer)
                if parsers.extracts_calls:
                    tool_choice_auto = False

                all_previous_token_ids: Optional[List[List[int]]]
    why: >-
      vLLM's streaming for tool parsers takes quadratic time, mixes up choices and never signals the end of the output,
      so qwen3_coder goes around it. It can go when vLLM has both parsers.
  - edit:
      path: vllm/entrypoints/openai/serving_chat.py
      find: "                    delta_text = output.text\n"
      replace: |2
                            output = parsers.without_reasoning(res, output)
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
                parsers = ChatParsers(self, request, conversation, tokenizer)
                for output in final_res.outputs:
                    output = parsers.without_reasoning(final_res, output)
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

imports:
  - vllm.qwen3_parsers.serving
  - vllm.entrypoints.openai.api_server

# Each request brings its whole prompt as a template: a pattern that any trained model continues, so that the checks test
# the parsers and not the model's skill. Guided decoding would be exact, but it kills vLLM's CPU engine.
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
