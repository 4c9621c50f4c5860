---
breaking_changes:
  - >-
    The default checks try chats, the end of an answer, stop strings, token counts, JSON schemas, tools, reasoning,
    images, audio and adapters, where a release offers them. The next deploy verifies each running server once more, and
    restarts none. To serve a release that fails one, add ``-NAME`` to ``vllm_checks``.
  - >-
    New weights of the same architecture revert if they predict real text much worse, and a new ``config.json`` alone
    excuses nothing. Vectors and scores are compared too, and so are the outcomes of ``vllm_load``'s file. If a change is
    meant, deploy once with ``vllm_expect_change=true``.
  - >-
    A node fails if it answers otherwise than the other nodes that have its model, flags and packs. For a node that is
    new or down, those outside ``-l`` are asked too. If they are meant to differ, raise ``vllm_agreement_limit``.
  - >-
    A release reverts if tools, reasoning or adapters worked before and their flag is gone. To take out
    ``enable_auto_tool_choice``, ``reasoning_parser`` or ``enable_lora``, deploy once with ``vllm_expect_change=true``.
  - >-
    A deploy is refused before the stop if the old server works, but its answers are not known and it cannot be asked.
    Raise ``vllm_request_timeout``, or deploy once with ``vllm_expect_change=true``.
minor_changes:
  - >-
    The playbook ``record`` writes a node's or an address's answers to a file, and ``files/record_transformers.py`` those
    of transformers. With ``vllm_reference``, every release must match that file.
  - Verification says which step it is at, and the report says what works for clients and whose answers were matched.
bugfixes:
  - A server that only transcribes, or that embeds or classifies each token, passes the default checks.
  - A tokenizer's space marks in an answer count as garbage.
  - A slow server, or one with a ``max_model_len`` of as little as 32, passes the default checks.
  - A line of ``vllm_load``'s file that the last good release refused too no longer fails the load.
