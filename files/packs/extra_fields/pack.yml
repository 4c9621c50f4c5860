---
format: 1
name: extra_fields
description: Makes vLLM 0.6.3 pass over unknown request fields, such as those that a gateway adds, unless they would change the answer.
requires:
  packages:
    vllm: "==0.6.3"
steps:
  - copy: {src: extra_fields.py, dest: vllm/extra_fields.py}
    why: Knows which fields must still be refused. It can go with the next step.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "    model_config = ConfigDict(extra=\"forbid\")\n"
      replace: |2
            model_config = ConfigDict(extra="ignore")

            @model_validator(mode="wrap")
            @classmethod
            def refuse_meaningful_extras(cls, data, handler):
                return extra_fields.validate(cls, data, handler)
    why: >-
      Some gateways add fields such as no_stop_trim to each completion, and the server answers 400.
      It can go with a vLLM that accepts unknown fields itself.
  - edit:
      path: vllm/entrypoints/openai/protocol.py
      find: "from vllm.entrypoints.chat_utils import"
      replace: |-
        from vllm import extra_fields
        from vllm.entrypoints.chat_utils import
    why: The previous step uses it, and it can go with that.
imports:
  - vllm.entrypoints.openai.protocol
