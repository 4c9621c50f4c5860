---
bugfixes:
  - >-
    With ``vllm_install: beside``, a deploy that built a kernel of the same release again failed verification, since the
    server was started from the first build.
