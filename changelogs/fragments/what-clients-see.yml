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
    A node fails if it answers otherwise than the other nodes of the run that have its model, flags and packs. If they are
    meant to differ, raise ``vllm_agreement_limit``.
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
