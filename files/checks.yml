---
# The checks that ship. docs/verify.md describes the format.

default:
  [models, known_answer, no_garbage, streaming, embedding, reranking, api_key,
   chats, answer_ends, stop_strings, token_counts, json_schemas, tools, thinking, images, audio, adapters, transcripts]

forbid_log:
  - EngineDeadError
  - AsyncLLMEngine is already dead
  - CUDA out of memory
  - "unrecognized arguments:"
  - "undefined symbol:"
  - Error in calling custom op
  - Failed to load general plugin
  - Failed to load plugin
  - falling back to pure PyTorch

checks:
  - name: models
    description: The server lists a model.
    request: {path: /v1/models}
    expect:
      - status == `200`
      - length(body.data) > `0`

  - name: known_answer
    description: It knows the capital of France. A plain completion, so no chat template or thinking is in the way.
    when: generates
    request:
      path: /v1/completions
      body:
        prompt: The capital of Italy is Rome. The capital of Japan is Tokyo. The capital of France is
        max_tokens: 8
        temperature: 0
    expect:
      - status == `200`
      - contains(text, 'Paris')

  - name: no_garbage
    description: Its prose is not empty, a few repeated tokens, mere punctuation or invalid characters.
    when: generates
    request:
      path: /v1/completions
      body: {prompt: "Water is essential for life because", max_tokens: 24, temperature: 0}
    expect:
      - status == `200`
      - "!is_garbage(text)"

  - name: streaming
    description: A stream ends properly, and its usage agrees with the plain call's.
    when: generates
    requests:
      plain:
        path: /v1/completions
        body: &counting {prompt: "One, two, three,", max_tokens: 8, ignore_eos: true, temperature: 0}
      streamed:
        path: /v1/completions
        body:
          <<: *counting
          stream: true
          stream_options: {include_usage: true}
    expect:
      - plain.status == `200` && streamed.status == `200`
      - streamed.done
      - length(streamed.events[?choices[0].finish_reason]) == `1`
      - streamed.text != ''
      - streamed.events[-1].usage.prompt_tokens == plain.body.usage.prompt_tokens
      - streamed.events[-1].usage.completion_tokens == plain.body.usage.completion_tokens

  - name: embedding
    description: Sentences that mean the same lie closer than others, and a sentence gets the same vector in a batch.
    when: task == 'embed'
    requests:
      batch:
        path: /v1/embeddings
        body:
          input:
            - &cat A cat is sleeping on the sofa.
            - A kitten takes a nap on the couch.
            - The central bank is raising interest rates again, to bring inflation down before the end of the year.
      alone: {path: /v1/embeddings, body: {input: *cat}}
    expect:
      - batch.status == `200` && alone.status == `200`
      - length(batch.body.data) == `3`
      - >-
        batch.body.data[].embedding | cosine([0], [1]) > cosine([0], [2]) && cosine([0], [1]) > cosine([1], [2])
      - cosine(alone.body.data[0].embedding, batch.body.data[0].embedding) > `0.98`

  - name: reranking
    description: Of three documents, the one that answers the question gets the highest score.
    when: task == 'rerank'
    request:
      path: /v1/rerank
      body:
        query: What is the capital of France?
        documents: [Bananas are rich in potassium., The capital of France is Paris., The train leaves at seven.]
    expect:
      - status == `200`
      - length(body.results) == `3`
      - body.results[0].index == `1`
      - body.results[0].relevance_score > body.results[1].relevance_score

  - name: api_key
    description: Where there is a key, a request without it is refused.
    when: has_key && !is_legacy
    request: {path: /v1/models, auth: false}
    expect:
      - status == `401`

  # These follow the release: the node tries each where the flags or the model offer it. `speech` sends speech.wav along.
  - name: chats
    description: The template passes a question on, a stream equals the plain answer, and no tokenizer's mark shows.
    feature: true
  - name: answer_ends
    description: An answer ends where the model ends it.
    feature: true
  - name: stop_strings
    description: An answer ends before a stop string.
    feature: true
  - name: token_counts
    description: "`max_tokens` holds, and `usage` is right."
    feature: true
  - name: json_schemas
    description: An answer fits the schema of its `response_format`.
    feature: true
  - name: tools
    description: With `enable_auto_tool_choice`, a call arrives as a call, with arguments that fit.
    feature: true
  - name: thinking
    description: With a `reasoning_parser`, thinking is kept out of the answer.
    feature: true
  - name: images
    description: A model that sees takes an image.
    feature: true
  - name: audio
    description: A model that hears takes speech in a chat.
    feature: speech
  - name: adapters
    description: Each LoRA adapter answers, and does not predict real text far worse than the model alone.
    feature: true
  - name: transcripts
    description: A server that only transcribes writes down a spoken sentence.
    feature: speech

  - name: chat
    description: The chat template works, and the model answers through it.
    request:
      path: /v1/chat/completions
      body:
        messages: [{role: user, content: "What is the capital of France?"}]
        chat_template_kwargs: {enable_thinking: false}
        max_tokens: 64
        temperature: 0
    expect:
      - status == `200`
      - contains(text, 'Paris')

  - name: two_choices
    description: A request with n=2 gets two answers. It makes the engine copy cache blocks.
    request:
      path: /v1/completions
      body: {prompt: "My favourite season is", "n": 2, max_tokens: 20, ignore_eos: true, temperature: 0.7, seed: 1}
    expect:
      - status == `200`
      - length(body.choices[?text != '']) == `2`

  - name: long_prompt
    description: It continues a prompt of over 1,500 tokens correctly.
    request:
      path: /v1/completions
      body:
        prompt: {$repeat: [" The capital of France is Paris. The capital of Italy is Rome.", 115]}
        max_tokens: 10
        temperature: 0
    expect:
      - status == `200`
      - body.usage.prompt_tokens > `1500`
      - contains(text, 'capital')

  - name: cached_prefix
    description: >-
      A repeated prefix is served from the cache, and is reported as cached tokens. That needs enable_prefix_caching in
      vllm_args, and enable_prompt_tokens_details where vLLM has that flag. 0.6.3 needs the pack engine_fixes instead.
    requests:
      first: &repeated
        path: /v1/chat/completions
        body:
          messages: [{role: user, content: {$repeat: ["Rivers flow to the sea, and rain fills the rivers. ", 100]}}]
          max_tokens: 8
          temperature: 0
      second: *repeated
    expect:
      - first.status == `200` && second.status == `200`
      - second.body.usage.prompt_tokens_details.cached_tokens > `0`

  - name: tool_call
    description: The model calls a tool, and the parser turns that into an OpenAI tool call.
    request:
      path: /v1/chat/completions
      body:
        messages: [{role: user, content: "What is the weather in Paris? Use the tool."}]
        tools:
          - type: function
            function:
              name: get_weather
              description: The current weather in a city.
              parameters: {type: object, properties: {city: {type: string}}, required: [city]}
        tool_choice: auto
        max_tokens: 1024
        temperature: 0
    expect:
      - status == `200`
      - body.choices[0].message.tool_calls[0].function.name == 'get_weather'
      - contains(from_json(body.choices[0].message.tool_calls[0].function.arguments).city, 'Paris')

  - name: reasoning
    description: Thinking is split from the answer.
    request:
      path: /v1/chat/completions
      body:
        messages: [{role: user, content: "What is 17 plus 25?"}]
        max_tokens: 1536
        temperature: 0
    expect:
      - status == `200`
      - length(body.choices[0].message.reasoning_content || body.choices[0].message.reasoning || '') > `0`
      - contains(text, '42')
      - "!contains(text, 'think>')"

  - name: image
    description: It sees that a picture is red.
    request:
      path: /v1/chat/completions
      body:
        messages:
          - role: user
            content:
              - type: image_url
                image_url:
                  url: "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQMAAACQp+OdAAAAA1BMVEX/AAAZ\
                    4gk3AAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
              - {type: text, text: "Which colour fills this picture?"}
        chat_template_kwargs: {enable_thinking: false}
        max_tokens: 256
        temperature: 0
    expect:
      - status == `200`
      - matches(lower(text), '\bred\b')

  - name: malformed
    description: Malformed requests get a 4xx.
    requests:
      not_json: {path: /v1/completions, raw: "{"}
      no_messages: {path: /v1/chat/completions, body: {messages: 7}}
      negative: {path: /v1/completions, body: {prompt: Hello, max_tokens: -1}}
      other_model: {path: /v1/completions, body: {model: no-such-model, prompt: Hello}}
    expect:
      - min(*.status) >= `400` && max(*.status) < `500`
